"""Prefill and decoding for any model that takes an `Attention`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from keelrl.toolkit.attention.tree import Attention
from keelrl.toolkit.generation.kv_cache import KVCache
from keelrl.toolkit.packing.pack import Pack
from keelrl.toolkit.packing.planner import Limits, Row, plan, shared_length

NextLogits = Callable[[Tensor, Tensor, Attention, Tensor], Tensor]
"""Maps `tokens [T]`, `positions [T]`, their attention, and indices `[R]` into them, to whole logits `[R, V]`."""


class Decoder(Protocol):
    """What the sampler needs of a backend. Logits are float32 and whole, and the same on every rank of a replica."""

    def start(self, prompts: Sequence[Row]) -> Tensor:
        """Forget any earlier rows, and return the logits that follow each prompt."""

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and return the logits that follow."""

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with only these rows, in this order."""


class TreeDecoder:
    """A `Decoder` that prefills prompts as a prefix tree, and runs the model on live rows only."""

    def __init__(self, next_logits: NextLogits, device: torch.device, limits: Limits) -> None:
        self._next_logits, self._device, self._limits = next_logits, device, limits

    def start(self, prompts: Sequence[Row]) -> Tensor:
        groups = _group_equal(prompts) if self._limits.share_prefixes else [[row] for row in range(len(prompts))]
        distinct = [prompts[group[0]] for group in groups]
        prompt_of = np.empty(len(prompts), np.int64)
        for index, group in enumerate(groups):
            prompt_of[group] = index
        prefix = self._common_prefix(distinct)
        self._cache = KVCache(len(prefix), np.array([len(prompt) for prompt in distinct]), prompt_of, self._device)

        batches = plan(distinct, self._limits)[0]
        logits: list[Tensor] = []
        for batch in batches:
            pack = Pack.of([distinct[index] for index in batch], self._limits.share_prefixes)
            if logits and len(prefix):
                pack = pack.after(Pack.of([prefix]))
            last = torch.tensor([branch.path[-1] for branch in pack.branches], device=self._device)
            tokens, positions = pack.tokens.to(self._device), pack.positions.to(self._device)
            logits.append(self._next_logits(tokens, positions, self._cache.prefill(pack, batch), last))
        return torch.cat(logits)[torch.from_numpy(np.argsort(np.concatenate(batches))[prompt_of]).to(self._device)]

    def step(self, tokens: Tensor) -> Tensor:
        positions, attention = self._cache.advance()
        return self._next_logits(tokens, positions, attention, torch.arange(len(tokens), device=self._device))

    def keep(self, rows: Sequence[int]) -> None:
        self._cache.keep(np.array(rows, np.int64))

    def _common_prefix(self, prompts: list[Row]) -> Row:
        """Return what all prompts begin with, if that is enough to be worth two more matmuls in each layer."""
        length = min(shared_length(prompts[0], prompt[:-1]) for prompt in prompts)
        worthwhile = self._limits.share_prefixes and length * (len(prompts) - 1) > self._limits.pass_cost
        return prompts[0][: length if worthwhile else 0]


def _group_equal(prompts: Sequence[Row]) -> list[list[int]]:
    """Group the rows of equal prompts. An outsize group is split, since every group gets the seats of the largest."""
    equal = defaultdict(list)
    for row, prompt in enumerate(prompts):
        equal[prompt.tobytes()].append(row)
    most = 2 * len(prompts) // len(equal)
    return [rows[start : start + most] for rows in equal.values() for start in range(0, len(rows), most)]
