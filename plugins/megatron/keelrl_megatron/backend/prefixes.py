"""The keys of a shared prefix, in a form that Megatron's recomputation allows."""

from functools import partial

import torch
from torch import Tensor

from keelrl.toolkit.attention import PrefixKeys
from keelrl.toolkit.packing import Pack


class DetachedPrefixKeys(PrefixKeys):
    """Lends copies, since a layer that Megatron will recompute has no graph until the backward pass comes to it.

    The packs' gradients gather on the copies. They join the prefix's graph by hooks, whenever that graph is built.
    """

    def __init__(self, prefix: Pack) -> None:
        super().__init__(prefix)
        self._copies: dict[int, list[Tensor]] = {}

    def keep(self, layer: int, key: Tensor, value: Tensor) -> None:
        if layer not in self._copies:
            # A value is a view, which would keep the queries in memory too.
            self._copies[layer] = [part.detach().contiguous().requires_grad_() for part in (key, value)]
            with torch.enable_grad():
                super().keep(layer, *self._copies[layer])
        for part, copy in zip((key, value), self._copies[layer], strict=True):
            if part.requires_grad:
                part.register_hook(partial(_plus_gradient_of, copy))

    def backward(self, states: Tensor) -> None:
        super().backward(states.new_zeros((), requires_grad=True))  # This goes only as far as the copies.
        torch.autograd.backward(states, torch.zeros_like(states))


def _plus_gradient_of(copy: Tensor, gradient: Tensor) -> Tensor:
    lent, copy.grad = copy.grad, None
    return gradient if lent is None else gradient + lent
