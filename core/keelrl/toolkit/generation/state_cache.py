"""The tensors of hybrid models' recurrent states, and the scans that read and write them."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from keelrl.toolkit.attention.recurrence import Run, Scan, ScanPlan
from keelrl.toolkit.generation.sampling import upload
from keelrl.toolkit.generation.scheduler import Step
from keelrl.toolkit.generation.state_slots import StateSlots

_NO_TOKENS = np.zeros(0, np.int64)


class StateCache:
    """For each scan of the model, its states as `[slots, ...]`. It starts with no slots."""

    def __init__(
        self, samples: Mapping[Hashable, Tensor], capacity: int, where: torch.device, slot_bytes: int = 0
    ) -> None:
        """`samples` has one row's state of each scan."""
        self.slots, self._size = StateSlots(capacity), 0
        self.slot_bytes = slot_bytes
        """On the rank where a slot is largest."""
        self.tensors = {
            key: torch.empty(0, *like.shape[1:], dtype=like.dtype, device=where) for key, like in samples.items()
        }

    def reserve(self, slots: int) -> None:
        """Grow to at least `slots`, if there may be that many. One tensor moves at a time."""
        if min(slots, self.slots.capacity) <= self._size:
            return
        self._size = min(max(slots, 2 * self._size), self.slots.capacity)
        for key, held in self.tensors.items():
            self.tensors[key] = held.new_empty(self._size, *held.shape[1:])
            self.tensors[key][: len(held)] = held


class StepScans:
    """The `Recurrence` of one step. Each scan reads all the slots that it needs before it writes any."""

    def __init__(self, cache: StateCache, step: Step, device: torch.device) -> None:
        cache.reserve(cache.slots.touched)
        self._cache = cache
        runs, last_run_of = _runs(step, cache.slots)
        self._plan = ScanPlan(runs, step.tokens, device)
        by_level = defaultdict(list)
        for slot, run in last_run_of.items():
            level, row = self._plan.places[run]
            by_level[level].append((row, slot))
        self._writes: list[tuple[int, Tensor | slice, Tensor]] = []
        for level, pairs in by_level.items():
            rows, slots = map(np.array, zip(*sorted(pairs), strict=True))
            in_order = np.array_equal(rows, np.arange(len(rows)))  # As in decoding, which is then spared a copy.
            self._writes.append((level, slice(len(rows)) if in_order else upload(rows, device), upload(slots, device)))

    def recur(self, scan: Scan, /) -> Tensor:
        held = self._cache.tensors[scan.key]
        output, states = self._plan(scan, held)
        for level, rows, slots in self._writes:
            held.index_copy_(0, slots, states[level][rows].to(held.dtype))
        return output


def _runs(step: Step, slots: StateSlots) -> tuple[list[Run], dict[int, int]]:
    """Cut the step's chunks where a state is copied. Also return the run whose last state each changed slot gets."""
    runs: list[Run] = []
    holds: dict[int, Run] = {}  # By slot, a run of no tokens that starts from what the slot holds by now.
    copies, at = deque(step.state_copies), 0

    def state_in(slot: int) -> Run:
        return holds.get(slot) or Run(_NO_TOKENS, given=slot)

    def copy_what_is_due() -> None:
        while copies and copies[0].after_tokens <= at:
            _, source, target = copies.popleft()
            holds[target] = state_in(source)

    for sequence, start, end in step.chunks:
        slot, last = slots.of[sequence], at + end - start
        copy_what_is_due()
        if start == 0:
            holds[slot] = Run(_NO_TOKENS)
        while at < last:
            stop = min(last, copies[0].after_tokens) if copies else last
            runs.append(state_in(slot)._replace(tokens=np.arange(at, stop)))
            holds[slot], at = Run(_NO_TOKENS, after=len(runs) - 1), stop
            copy_what_is_due()
    return runs, {slot: state.after for slot, state in holds.items() if state.after is not None}
