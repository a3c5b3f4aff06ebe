"""The sizes of a model that memory follows from, counted on a copy of it that has shapes and no data."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import torch
import transformers
from torch import nn

from keelrl.config import LoraConfig
from keelrl.toolkit.hf.pretrained import Pretrained


class Matrix(NamedTuple):
    """A linear layer, or one for each of a mixture's `experts`."""

    name: str
    inputs: int
    outputs: int
    experts: int = 0


@attrs.frozen(kw_only=True)
class ModelSizes:
    """Counts of values, not of bytes."""

    parameters: int
    layers: int
    layer_parameters: int
    """Those of the largest layer."""
    expert_parameters: int
    outer_parameters: int
    """Those outside the layers: the embedding and the LM head."""
    vocabulary: int
    hidden: int
    norms: int
    """How many norms of the hidden state a layer has."""
    layer_activations: int
    """What the widest layer keeps of one token for the backward pass, beside its norms."""
    key_width: int
    """A token's keys and values in one layer."""
    matrices: tuple[Matrix, ...] = attrs.field(repr=False)

    @classmethod
    def of(cls, pretrained: Pretrained) -> "ModelSizes | None":
        """Return None for what is no stack of layers, or cannot be built. The backend then says what is wrong."""
        text = pretrained.text_config
        try:
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(
                    copy.deepcopy(pretrained.hf_config), trust_remote_code=pretrained.trust_remote_code
                )
        except (ValueError, ImportError):
            return None
        stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
        if not stacks:
            return None
        layers, hidden = max(stacks, key=_count), model.get_input_embeddings().weight.shape[1]
        active = getattr(text, "num_experts_per_tok", None) or 1
        matrices = [list(_matrices(layer)) for layer in layers]
        every = tuple(matrix for each in matrices for matrix in each)
        return cls(
            parameters=_count(model),
            layers=len(layers),
            layer_parameters=max(map(_count, layers)),
            expert_parameters=sum(each.inputs * each.outputs * each.experts for each in every),
            outer_parameters=_count(model) - _count(layers),
            vocabulary=pretrained.vocab_size,
            hidden=hidden,
            norms=max(sum(each.shape == (hidden,) for each in _weights(layer)) for layer in layers),
            layer_activations=max(sum(_kept(matrix, active) for matrix in each) for each in matrices),
            key_width=_key_width(text, hidden),
            matrices=every,
        )

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden

    def adapter_parameters(self, lora: LoraConfig) -> int:
        names = tuple(target.rpartition(".")[2] for target in lora.target_modules or ("",))
        adapted = (each for each in self.matrices if each.name.endswith(names) or (each.experts and "experts" in names))
        return sum(lora.rank * (each.inputs + each.outputs) * max(1, each.experts) for each in adapted)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _weights(layer: nn.Module) -> Iterator[nn.Parameter]:
    return (parameter for name, parameter in layer.named_parameters() if not name.endswith("bias"))


def _matrices(layer: nn.Module) -> Iterator[Matrix]:
    for name, parameter in layer.named_parameters():
        owner = layer.get_submodule(name.rpartition(".")[0])
        transposed = getattr(owner, "is_transposed", False) or type(owner).__name__ == "Conv1D"
        if parameter.ndim in (2, 3) and not name.endswith("bias") and not isinstance(owner, nn.Conv1d):
            *experts, outputs, inputs = (parameter.mT if transposed else parameter).shape
            yield Matrix(name.removesuffix(".weight"), inputs, outputs, *experts)


def _kept(matrix: Matrix, active_experts: int) -> int:
    """A matmul keeps its input. What follows it, a norm or an activation, keeps about twice its output."""
    return (matrix.inputs + 2 * matrix.outputs) * (active_experts if matrix.experts else 1)


def _key_width(text: Any, hidden: int) -> int:
    heads = getattr(text, "num_attention_heads", None) or 1
    head_dim = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or hidden // heads
    return 2 * (getattr(text, "num_key_value_heads", None) or heads) * head_dim
