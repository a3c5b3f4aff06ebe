"""Recurrent and convolutional layers over a pack: a branch starts from the state that its parent ended in."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol, runtime_checkable

import attrs
import numpy as np
import torch
from torch import Tensor

from keelrl.toolkit.packing.pack import Pack
from keelrl.toolkit.packing.planner import Row

# A state is as large as many tokens' inputs, so a shorter node is scanned again by each of its children.
_SHORTEST_NODE = 16


@attrs.frozen(eq=False)
class Scan:
    """One recurrence of one layer, whose `H` heads or channels do not interact."""

    key: Hashable
    """Names its state among all of the model's."""
    kernel: Callable[..., tuple[Tensor, Tensor]]
    """Maps `(state, lengths [B], *inputs, *weights)` to the outputs and the state `[B, ...]` after each length.

    `state` is None where the rows begin. Inputs and outputs are `[B, L, H, ...]`, and zeros pad the inputs.
    """
    inputs: Sequence[Tensor]
    """Each `[T, H, ...]`, or with fewer heads, each of which serves a group of the `H`."""
    weights: Sequence[Tensor] = ()
    """Each `[H, ...]`."""


@runtime_checkable
class Recurrence(Protocol):
    """What an `Attention` also offers if it serves hybrid models."""

    def recur(self, scan: Scan, /) -> Tensor:
        """Return the outputs `[T, H, ...]` of a scan along each token's row."""


class Run(NamedTuple):
    """Tokens that follow one another in a row."""

    tokens: Row
    start: int | None
    """The state before them, counting those given and then each run's last. None is the beginning of a row."""


class ScanPlan:
    """Scans runs in padded batches of like length, each run after the one that it starts from."""

    def __init__(self, runs: Sequence[Run], given: int, token_count: int, device: torch.device) -> None:
        """`given` is the number of states that come from outside."""
        depths = [0] * given
        alike = defaultdict(list)
        for index, run in enumerate(runs):
            depths.append(0 if run.start is None else depths[run.start] + 1)
            alike[depths[-1], _size_class(len(run.tokens))].append(index)

        self._levels: list[list[_Batch]] = [[] for _ in range(max(depths) + 1)]
        self._places = [(0, index) for index in range(given)] + [(0, 0)] * len(runs)
        filled = Counter({0: given})
        for (depth, _), members in sorted(alike.items()):
            starts = [self._places[start][1] for index in members if (start := runs[index].start) is not None]
            self._levels[depth].append(_Batch([runs[index].tokens for index in members], starts, token_count, device))
            for index in members:
                self._places[given + index] = (depth, filled[depth])
                filled[depth] += 1

        batches = [batch for level in self._levels for batch in level]
        gathered = np.concatenate([batch.tokens.ravel() for batch in batches])
        output_index = np.zeros(token_count + 1, np.int64)
        output_index[gathered] = np.arange(len(gathered))
        self._sizes = [batch.tokens.size for batch in batches]
        self._input_index = torch.from_numpy(gathered).to(device)
        self._output_index = torch.from_numpy(output_index[:-1]).to(device)
        self._given = given

    def __call__(self, scan: Scan, given: Tensor | None, wanted: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """Return each token's output, and the state after each `wanted` run."""
        padded = (torch.cat([part, torch.zeros_like(part[:1])]) for part in scan.inputs)
        inputs = zip(*(part.index_select(0, self._input_index).split(self._sizes) for part in padded), strict=True)
        outputs: list[Tensor] = []
        states: list[Tensor] = []
        for level in self._levels:
            ends = [] if states or given is None else [given]
            for batch in level:
                before = states[-1].index_select(0, batch.starts) if states else None
                rows = [part.unflatten(0, batch.tokens.shape) for part in next(inputs)]
                output, after = scan.kernel(before, batch.lengths, *rows, *scan.weights)
                outputs.append(output.flatten(0, 1))
                ends.append(after)
            states.append(ends[0] if len(ends) == 1 else torch.cat(ends))
        places = (self._places[self._given + run] for run in wanted)
        return torch.cat(outputs).index_select(0, self._output_index), [states[depth][row] for depth, row in places]


class _Batch:
    def __init__(self, runs: list[Row], starts: list[int], padding: int, device: torch.device) -> None:
        self.tokens = np.full((len(runs), max(map(len, runs))), padding)
        for row, run in zip(self.tokens, runs, strict=True):
            row[: len(run)] = run
        self.lengths = torch.tensor([len(run) for run in runs]).to(device)
        self.starts = torch.tensor(starts, dtype=torch.long).to(device)


def runs_of(pack: Pack) -> list[Run]:
    """Cut a pack where it forks. If it follows a shared prefix, that one's last state is the one state given."""
    parent_of: dict[int, int | None] = {}
    for branch in pack.growing_branches():
        parent_of[int(branch.path[branch.shared])] = int(branch.path[branch.shared - 1]) if branch.shared else None
    for parent in list(parent_of.values()):
        if parent is not None and parent >= 0:
            parent_of.setdefault(parent + 1, parent)
    children = Counter(parent_of.values())

    given = int(pack.shared_prefix is not None)
    nothing: Row = np.zeros(0, np.int64)
    # By a node's last token: the nearest state that is kept, and the tokens since then.
    leading_to: dict[int | None, Run] = {None: Run(nothing, None), -1: Run(nothing, 0)}
    runs: list[Run] = []
    for first, end in pairwise([*sorted(parent_of), len(pack)]):
        lead = leading_to[parent_of[first]]
        run = leading_to[end - 1] = Run(np.concatenate([lead.tokens, np.arange(first, end)]), lead.start)
        forks = children[end - 1]
        if forks == 0 or (forks > 1 and len(run.tokens) >= _SHORTEST_NODE):
            leading_to[end - 1] = Run(nothing, given + len(runs))
            runs.append(run)
    return runs


def _size_class(length: int) -> int:
    return 0 if length == 1 else math.ceil(math.log(max(length, _SHORTEST_NODE), 1.5))
