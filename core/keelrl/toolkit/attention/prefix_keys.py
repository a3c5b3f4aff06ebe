"""The keys, values and recurrent states of a prefix that is computed once for several packs."""

from collections.abc import Hashable

import torch
from torch import Tensor

from keelrl.toolkit.packing.pack import Pack


class PrefixKeys:
    """The keys and values of one prefix. Each call of attention in a pass must have a layer number of its own."""

    def __init__(self, prefix: Pack) -> None:
        self._length = len(prefix)
        self._computed: dict[Hashable, list[Tensor]] = {}
        self._lent: dict[Hashable, list[Tensor]] = {}

    def keep(self, layer: int, key: Tensor, value: Tensor) -> None:
        self._lend(layer, [part[: self._length] for part in (key, value)])

    def keep_state(self, key: Hashable, state: Tensor) -> None:
        self._lend(("state", key), [state])

    def state(self, key: Hashable) -> Tensor:
        """Return a recurrence's state after the prefix's last token."""
        return self._lent["state", key][0]

    def before(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Put the prefix's keys and values in front of a pack's own."""
        keys, values = self._lent[layer]
        return torch.cat([keys.to(key.dtype), key]), torch.cat([values.to(value.dtype), value])

    def backward(self, states: Tensor) -> None:
        """Finish the backward pass. It starts at the prefix's final `states`, where FSDP expects it to."""
        outputs, gradients = [states], [torch.zeros_like(states)]
        for layer, computed in self._computed.items():
            for part, lent in zip(computed, self._lent[layer], strict=True):
                if lent.grad is not None:
                    outputs.append(part)
                    gradients.append(lent.grad.to(part.dtype))
        torch.autograd.backward(outputs, gradients)

    def _lend(self, name: Hashable, computed: list[Tensor]) -> None:
        if name not in self._computed:  # Activation checkpointing shows them again.
            self._computed[name] = computed
            # In float32, so that the gradients of many packs add up without loss.
            self._lent[name] = [part.detach().float().requires_grad_(part.requires_grad) for part in computed]
