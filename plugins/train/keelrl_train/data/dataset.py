"""The training and held-out rows of a run, and the order in which they are drawn."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Generic, TypeVar

import attrs

from keelrl import ConfigError, DataError
from keelrl_train import seeds
from keelrl_train.config.sections import DataConfig
from keelrl_train.data.readers import Rows, open_rows

LOGGER = logging.getLogger("keelrl.train")
Row = Mapping[str, Any]
Example = TypeVar("Example")

ROWS_CHECKED_AHEAD = 1000


class Overlong(DataError):
    """A row is over the length limit."""


@attrs.frozen
class Split:
    """A range of the rows of one source."""

    source: str
    rows: Rows
    indices: range

    @classmethod
    def open(cls, source: str, limit: int | None = None, hub_split: str | None = None) -> "Split":
        rows = open_rows(source, split=hub_split)
        return cls(source, rows, range(len(rows))[:limit])

    def find(self, key: str) -> str | None:
        """Return the column that `key` names, whatever its case, if there is one."""
        return self.rows.column(key) if self.rows.columns_like(key) else None

    def column(self, key: str, advice: str) -> str:
        """Return the column that `key` names, whatever its case."""
        try:
            return self.rows.column(key)
        except DataError as error:
            raise DataError(f"{error} {advice}") from None


def open_splits(config: DataConfig) -> tuple[Split, Split | None]:
    """Return the training rows, and the held-out rows if there are any."""
    train = Split.open(config.train)
    if config.eval is None:
        return train, None
    if isinstance(config.eval, str):
        return train, Split.open(config.eval, config.max_eval_rows, hub_split="test")
    # A share is taken as it was typed: in floating point, 0.07 of 100 rows is over 7.
    count = int(config.eval) if config.eval >= 1 else math.ceil(Decimal(str(config.eval)) * len(train.indices))
    if count >= len(train.indices):
        raise ConfigError(f"data.eval: holding out {count} of {len(train.indices)} rows leaves none to train on.")
    held_out = attrs.evolve(train, indices=train.indices[-count:][: config.max_eval_rows])
    return attrs.evolve(train, indices=train.indices[:-count]), held_out


def cell(row: Row, column: str) -> Any:
    if row.get(column) is None:
        raise DataError(f"the row has no {column!r}")
    return row[column]


def require_length(ids: Sequence[int], limit: int, what: str) -> None:
    if len(ids) > limit:
        raise Overlong(f"{what} has {len(ids)} tokens, over the limit of {limit}; data.overlong=skip leaves it out")


class Examples(Generic[Example]):
    """A split whose rows are encoded as they are read, so that memory does not grow with the file."""

    def __init__(
        self, split: Split, encode: Callable[[Row], Example], config: DataConfig, check_ahead: bool = True
    ) -> None:
        self.split = split
        self._encode = encode
        self._config = config
        checked = min(len(self), ROWS_CHECKED_AHEAD if check_ahead else 1)
        overlong = sum(self.get(index) is None for index in range(checked))
        if overlong == len(self):
            raise self._all_overlong()
        if overlong:
            LOGGER.warning("%d of the first %d rows of %s are too long: skipped.", overlong, checked, split.source)

    def __len__(self) -> int:
        return len(self.split.indices)

    def get(self, index: int) -> Example | None:
        """Return an example, or None for an over-long row that is to be skipped."""
        index = self.split.indices[index]
        row = self.split.rows[index]
        try:
            return self._encode(row)
        except DataError as error:
            if isinstance(error, Overlong) and self._config.overlong == "skip":
                return None
            raise DataError(f"{self.split.rows.where(index)}: {error}") from error

    def chunks(self, size: int) -> Iterator[list[Example]]:
        """Yield every example that is not skipped, in the order of the file."""
        empty = True
        for start in range(0, len(self), size):
            found = (self.get(index) for index in range(len(self))[start : start + size])
            if chunk := [example for example in found if example is not None]:
                empty = False
                yield chunk
        if empty:
            raise self._all_overlong()

    def draw(self, position: int, count: int, seed: int) -> tuple[list[Example], int]:
        """Return `count` examples from `position` in an endless series of epochs, and the position after them."""
        drawn: list[Example] = []
        misses = 0
        while len(drawn) < count:
            epoch, index = divmod(position, len(self))
            if self._config.shuffle:
                index = seeds.shuffled(index, len(self), seeds.derive(seed, "order", epoch))
            position += 1
            example = self.get(index)
            misses = misses + 1 if example is None else 0
            if misses >= 2 * len(self):  # That many in a row span a whole epoch.
                raise self._all_overlong()
            if example is not None:
                drawn.append(example)
        return drawn, position

    def _all_overlong(self) -> DataError:
        return DataError(f"Every row of {self.split.source} is over the length limit.")
