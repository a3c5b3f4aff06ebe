"""Batches: right-padded rows, whose lengths are the truth. The pad id means nothing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, NotRequired, Self, TypedDict, TypeVar

import torch
from torch import Tensor

from keelrl.errors import DataError

__all__ = ["BatchedDataDict", "GenerationDatumSpec", "GenerationOutputSpec", "pad_rows"]

Spec = TypeVar("Spec")


class GenerationDatumSpec(TypedDict):
    """What `generate` takes."""

    input_ids: Tensor
    """[B, S]: the prompts."""
    input_lengths: Tensor
    """[B]"""
    seeds: NotRequired[Tensor]
    """[B]: a seed for each row. By default they follow from the config's seed and the number of earlier calls."""


class GenerationOutputSpec(TypedDict):
    """What `generate` returns."""

    output_ids: Tensor
    """[B, T]: each prompt and then its response."""
    generation_lengths: Tensor
    """[B]: tokens in the response, with the one that stopped it."""
    unpadded_sequence_lengths: Tensor
    """[B]: tokens in prompt and response."""
    logprobs: Tensor
    """[B, T]: as `get_logprobs` defines them, and 0 on the prompt."""
    truncated: Tensor
    """[B]: whether a length limit ended the response."""


class BatchedDataDict(dict[str, Any], Generic[Spec]):
    """A dict of columns, each a tensor, array or list with one entry for each row."""

    @classmethod
    def from_sequences(cls, sequences: Iterable[Sequence[int] | Tensor], pad_id: int = 0) -> Self:
        """Make `input_ids` and `input_lengths` from rows of token ids."""
        rows = [torch.as_tensor(row, dtype=torch.long) for row in sequences]
        return cls(input_ids=pad_rows(rows, pad_id), input_lengths=torch.tensor([len(row) for row in rows]).long())

    @classmethod
    def from_batches(cls, batches: Sequence[Mapping[str, Any]]) -> Self:
        """Join batches end to end, padding the second dimension of tensors with zeros to the widest."""
        if any(batch.keys() != batches[0].keys() for batch in batches):
            raise DataError(f"Batches to be joined have different keys: {[sorted(batch) for batch in batches]}")
        return cls({key: _join([batch[key] for batch in batches]) for key in (batches[0] if batches else ())})

    @property
    def size(self) -> int:
        """The number of rows."""
        sizes = {key: len(column) for key, column in self.items() if _is_column(column)}
        if len(set(sizes.values())) > 1:
            raise DataError(f"Columns disagree on the number of rows: {sizes}")
        return next(iter(sizes.values()), 0)

    def select_indices(self, rows: Iterable[int] | Tensor) -> Self:
        """Return the given rows, in that order. A value that is not a column, such as a number, is passed along."""
        indices = rows.tolist() if isinstance(rows, Tensor) else [int(row) for row in rows]
        return type(self)({key: _select(column, indices) for key, column in self.items()})

    def slice(self, start: int, end: int) -> Self:
        return self.select_indices(range(self.size)[start:end])

    def repeat_interleave(self, times: int) -> Self:
        """Repeat each row, with its copies side by side."""
        return self.select_indices(torch.arange(self.size).repeat_interleave(times))

    def to(self, device: torch.device | str) -> Self:
        """Return a batch whose tensors are on `device`."""
        queued = torch.device(device).type != "cpu"  # An upload need not wait for the device.
        tensors = {key: each.to(device, non_blocking=queued) for key, each in self.items() if isinstance(each, Tensor)}
        return type(self)({**self, **tensors})


def pad_rows(rows: Sequence[Tensor], value: float = 0) -> Tensor:
    """Stack rows of different lengths, padded on the right."""
    if not rows:
        return torch.zeros(0, 0, dtype=torch.long)
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=value)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _select(column: Any, indices: list[int]) -> Any:
    if isinstance(column, list | tuple):
        return [column[index] for index in indices]
    return column[indices] if _is_column(column) else column


def _join(columns: list[Any]) -> Any:
    if not _is_column(columns[0]):
        return columns[0]
    if not isinstance(columns[0], Tensor):
        return [item for column in columns for item in column]
    return torch.cat(columns) if columns[0].ndim == 1 else pad_rows([row for column in columns for row in column])
