"""Decoding for models that cannot run on packs: rows of one length together, with the model's own cache if it works."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from keelrl.toolkit.packing import Row
from keelrl_dtensor.model.runner import Runner

_CACHE_NAMES = ("past_key_values", "cache_params", "state")


def cache_of(output: Any) -> dict[str, Any]:
    """Return the keyword that hands a model's cache back to it."""
    return {name: output[name] for name in _CACHE_NAMES if output.get(name) is not None}


@attrs.define
class _Group:
    """Rows of one length, so that nothing is padded. It runs until its last row ends."""

    ids: Tensor
    cache: dict[str, Any] = attrs.field(factory=dict)


class PlainDecoder:
    def __init__(
        self, runner: Runner, logits: Callable[[Tensor], Tensor], device: torch.device, use_cache: bool
    ) -> None:
        self._runner, self._logits, self._device, self._use_cache = runner, logits, device, use_cache

    def start(self, prompts: Sequence[Row]) -> Tensor:
        by_length = defaultdict(list)
        for row, prompt in enumerate(prompts):
            by_length[len(prompt)].append(row)
        self._groups = {
            length: _Group(torch.from_numpy(np.stack([prompts[row] for row in rows])).to(self._device))
            for length, rows in by_length.items()
        }
        seat_of = {row: (length, seat) for length, rows in by_length.items() for seat, row in enumerate(rows)}
        self._seats = [seat_of[row] for row in range(len(prompts))]
        return self._advance()

    def step(self, tokens: Tensor) -> Tensor:
        for group in self._groups.values():
            group.ids = torch.cat([group.ids, group.ids[:, -1:]], 1)
        for (length, seat), token in zip(self._seats, tokens, strict=True):
            self._groups[length].ids[seat, -1] = token
        return self._advance()

    def keep(self, rows: Sequence[int]) -> None:
        self._seats = [self._seats[row] for row in rows]
        live = {length for length, _ in self._seats}
        self._groups = {length: group for length, group in self._groups.items() if length in live}

    def _advance(self) -> Tensor:
        def next_logits() -> Tensor:
            states = {length: self._last_states(group) for length, group in self._groups.items()}
            return self._logits(torch.stack([states[length][seat] for length, seat in self._seats]))

        logits: Tensor = self._runner(next_logits)
        return logits

    def _last_states(self, group: _Group) -> Tensor:
        ids = group.ids[:, -1:] if group.cache else group.ids
        if not self._use_cache:
            return self._runner.row_states(ids)[:, -1]
        states, output = self._runner.trunk(input_ids=ids, use_cache=True, **group.cache)
        group.cache = cache_of(output)
        return states[:, -1]
