"""LoRA: peft's layers, with initial values, merging and saving that do not depend on the layout."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from keelrl import ConfigError, LoraConfig, PluginError
from keelrl.toolkit.parallel import Shard
from keelrl_dtensor.weights.tensors import SavedPart
from keelrl_dtensor.weights.weight import Weight, local


def peft_config(config: LoraConfig, model_name: str) -> Any:
    try:
        import peft
    except ImportError as error:
        raise PluginError("lora needs peft. Install keelrl-plugin-dtensor[lora].") from error
    return peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        target_modules=list(config.target_modules) if config.target_modules else "all-linear",
        task_type="CAUSAL_LM",
        base_model_name_or_path=model_name,
    )


@attrs.frozen
class Adapters:
    """The adapted layers of a model, by name."""

    layers: dict[str, Any]

    @classmethod
    def inject(cls, model: Any, config: LoraConfig, model_name: str) -> "Adapters":
        """Wrap the target layers of a model that is still on the meta device, and freeze all else."""
        settings = peft_config(config, model_name)
        head = model.get_output_embeddings()
        linear = [name for name, each in model.named_modules() if _is_linear(each) and each is not head]
        wanted = config.target_modules or sorted({name.rpartition(".")[2] for name in linear})
        matches = {target: [name for name in linear if f".{name}".endswith(f".{target}")] for target in wanted}
        if unmatched := [target for target, names in matches.items() if not names]:
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise ConfigError(f"lora.target_modules: no linear layer is named {unmatched}. There are: {choices}.")
        targets = settings.target_modules = sorted({name for names in matches.values() for name in names})
        settings.fan_in_fan_out = not isinstance(model.get_submodule(targets[0]), nn.Linear)

        from peft import inject_adapter_in_model

        inject_adapter_in_model(settings, model, low_cpu_mem_usage=True)
        return cls({name: model.eval().get_submodule(name) for name in targets})

    def factors(self) -> Iterator[tuple[nn.Module, SavedPart]]:
        """Yield the owner of each A and B, with its name in peft's files."""
        for name, layer in self.layers.items():
            for factor in ("lora_A", "lora_B"):
                owner = getattr(layer, factor)["default"]
                yield owner, SavedPart.all_of(f"base_model.model.{name}.{factor}.weight", owner.weight.shape)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        # peft's own switch also flips requires_grad, which FSDP reads once and must not see change.
        for layer in self.layers.values():
            layer._disable_adapters = True
        try:
            yield
        finally:
            for layer in self.layers.values():
                layer._disable_adapters = False

    def merged(self, frozen: Sequence[Weight]) -> Iterator[Shard]:
        """Return the frozen weights with the adapters added, as copies, so that the originals never drift."""
        # Gathered now, while every rank is here: they are small, and the shards are taken at each rank's own pace.
        factors = {
            layer.get_base_layer(): (
                layer,
                _whole(layer.lora_A["default"].weight),
                _whole(layer.lora_B["default"].weight),
            )
            for layer in self.layers.values()
        }

        def shards(weight: Weight) -> Iterator[Shard]:
            if weight.attribute != "weight" or weight.owner not in factors:
                return weight.shards()
            layer, down, up = factors[weight.owner]
            left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
            base = local(weight.tensor)
            left = left[weight.first_row : weight.first_row + len(base)]
            return weight.shards(torch.addmm(base, left.to(base), right.to(base), alpha=layer.scaling["default"]))

        return (shard for weight in frozen for shard in shards(weight))


def initialise(shards: Iterator[Shard], seed: int) -> None:
    """Start as peft does, with A uniform and B zero. Every rank draws the whole of A and keeps its part."""
    for shard in shards:
        if shard.name.endswith("lora_B.weight"):
            shard.data.zero_()
        else:
            generator = torch.Generator().manual_seed(zlib.crc32(shard.name.encode(), seed))
            bound = shard.shape[1] ** -0.5
            shard.data.copy_(torch.empty(shard.shape).uniform_(-bound, bound, generator=generator)[shard.box.slices()])


def _is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"  # GPT-2's transposed linear layer.


def _whole(parameter: Tensor) -> Tensor:
    parameter = parameter.detach()
    if isinstance(parameter, DTensor):
        return parameter.to(parameter.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined, no-any-return]
    return parameter
