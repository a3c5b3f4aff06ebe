"""What `data.train` and `data.eval` may be: one source of rows, or several by name."""

import os
import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

import attrs
from attrs import field

from keelrl.schema import KeyProblem, positive, structure


class InMemory:
    """A `Dataset` or a list of dicts. Wrapped, it is neither copied with the config nor written to `run.json`."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InMemory) and other.rows is self.rows

    def __hash__(self) -> int:
        return id(self.rows)


def one_source(value: Any, key: str = "source") -> str | InMemory:
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, InMemory):
        return value
    if isinstance(value, list | tuple) or is_from_datasets(value, "Dataset") or is_from_datasets(value, "DatasetDict"):
        return InMemory(value)
    raise KeyProblem(key, f"must be a file, a data set's name, a Dataset or a list of dicts, not {value!r:.80}")


def is_from_datasets(value: Any, kind: str) -> bool:
    datasets = sys.modules.get("datasets")  # Whoever holds such an object has imported it.
    return datasets is not None and isinstance(value, getattr(datasets, kind))


@attrs.frozen(kw_only=True)
class SourceConfig:
    """One source of a mixture, or one named set of held-out rows."""

    source: Any = field(converter=one_source)
    """A file or a hub data set. In Python, also a `Dataset` or a list of dicts."""
    weight: float | None = field(default=None, validator=positive)
    """Its share of the rows drawn, against the other weights. With no weights at all, each has its share by size."""
    reward: Any = None
    """Takes the place of the run's `reward` for these rows."""
    prompt_key: str | None = None
    """Its column of prompts, if that is not `data.prompt_key`."""
    answer_key: str | None = None
    """Its column of answers, if that is not `data.answer_key`."""


def held_out_sources(value: Any) -> str | InMemory | dict[str, SourceConfig] | float | None:
    if not isinstance(value, Real) or isinstance(value, bool):
        return None if value is None else training_sources(value, "eval")
    if not (0 < (amount := float(value)) < 1 or (amount >= 1 and amount % 1 == 0)):
        raise KeyProblem("eval", f"must be a source, a count of rows or a share below 1, not {value}")
    return amount


def training_sources(value: Any, key: str = "train") -> str | InMemory | dict[str, SourceConfig]:
    if not isinstance(value, Mapping) or is_from_datasets(value, "DatasetDict"):
        return one_source(value, key)
    if not value:
        raise KeyProblem(key, "names no source")
    named = {}
    for name, one in value.items():
        is_section = isinstance(one, SourceConfig | Mapping) and not is_from_datasets(one, "DatasetDict")
        named[str(name)] = structure(one if is_section else {"source": one}, SourceConfig, f"{key}.{name}")
    if len({one.weight is None for one in named.values()}) > 1:
        raise KeyProblem(key, "give a weight to every source, or to none")
    return named
