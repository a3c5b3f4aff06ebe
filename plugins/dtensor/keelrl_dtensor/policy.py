"""The driver's side of the dtensor backend."""

import torch
from safetensors.torch import save_file

from keelrl import ConfigError, Policy
from keelrl.interfaces import StrPath
from keelrl.toolkit.checkpoint import atomic_folder
from keelrl.toolkit.parallel import ParallelDims, Shard
from keelrl_dtensor.config import DTensorConfig
from keelrl_dtensor.weights import lora
from keelrl_dtensor.worker import DTensorWorker


class HfPolicy(Policy):
    """Any transformers causal language model, on one device or under FSDP2 with tensor and context parallelism."""

    worker_class = DTensorWorker
    supports_lora = supports_value_head = True

    def check_layout(self, world_size: int) -> None:
        dims, options = ParallelDims(self.config.parallel, world_size), self.config.section("dtensor", DTensorConfig)
        for dim in ("pipeline", "expert"):
            dims.refuse(dim, f"the dtensor backend has no {dim} parallelism. Use megatron")
        if dims.data % options.replicate:
            raise ConfigError(
                f"dtensor.replicate: {options.replicate} does not divide the {dims.data} data-parallel rank(s)."
            )
        text = self.pretrained.text_config
        heads, kv_heads = (getattr(text, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
        dims.require_divides("tensor", {"attention heads": heads, "key-value heads": kv_heads})
        if self.config.lora is not None:
            lora.peft_config(self.config.lora, self.pretrained.name)
            dims.refuse("tensor", "LoRA works only with data and context parallelism")

    def save_adapter(self, path: StrPath) -> None:
        """Write the LoRA adapters alone, as a folder that peft loads."""
        options = self.config.lora
        if options is None:
            raise ConfigError("This policy has no adapters to save: lora is not set.")
        answers = self.workers.call(_adapter_shards)
        tensors: dict[str, torch.Tensor] = {}
        for shard in (shard for _, shards in answers for shard in shards):
            tensors.setdefault(shard.name, torch.empty(shard.shape))[shard.box.slices()] = shard.data
        settings = lora.peft_config(options, self.config.model_name)
        settings.target_modules = answers[0][0]

        def write() -> None:
            with atomic_folder(path, marker="adapter_config.json") as folder:
                save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
                settings.save_pretrained(folder)

        self.workers.once(write)


def _adapter_shards(worker: DTensorWorker) -> tuple[list[str], list[Shard]]:
    shards = (shard for weight in worker.parts.adapter_weights for shard in weight.shards() if shard.primary)
    targets = list(worker.parts.adapters.layers) if worker.parts.adapters else []
    return targets, [Shard(each.name, each.shape, each.offset, each.data.to("cpu", copy=True)) for each in shards]
