"""A linear layer as plain tensors, which a compiled graph can take where it cannot take Megatron's module."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from keelrl.toolkit.cpu import linear


class LowRank(NamedTuple):
    """Adds `scale * up @ down` to a weight."""

    down: Tensor
    up: Tensor
    scale: float


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapter: LowRank | None = None


class AdapterHook(ABC):
    """A forward hook whose work a `Projection` can take over."""

    @abstractmethod
    def added_to(self, plain: Projection) -> Projection | None:
        """Return the adapted layer, or None if for now only the hook can compute it."""


def projection_of(module: Any) -> Projection | None:
    """Return all that an unsplit layer computes with, unless it is Transformer Engine's or has been changed."""
    if type(module) not in (ColumnParallelLinear, RowParallelLinear) or _has_other_changes(module):
        return None
    plain = Projection(module.weight, module.bias)
    match list(module._forward_hooks.values()):
        case []:
            return plain
        case [AdapterHook() as hook]:
            return hook.added_to(plain)
        case _:
            return None


def project(rows: Tensor, projection: Projection) -> Tensor:
    output = linear(rows, projection.weight, projection.bias)
    if projection.adapter is None:
        return output
    down, up, scale = projection.adapter
    return torch.addmm(output, rows @ down.T, up.T, alpha=scale)


def is_changed(module: nn.Module) -> bool:
    """Say whether something has hooked a module or replaced its `forward`, so that it must really be called."""
    return bool(module._forward_hooks) or _has_other_changes(module)


def _has_other_changes(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in vars(module)
