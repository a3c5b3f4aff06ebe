"""Parquet files and hub data sets, both read from Arrow files on disk."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from keelrl import DataError
from keelrl.errors import describe
from keelrl.schema import suggest
from keelrl_train.data.readers.rows import MAX_ROW_SIZE, Rows
from keelrl_train.data.readers.spool import scratch_file

_PIECE_SIZE = 128 << 10


class ParquetRows(Rows):
    """Parquet can only be read a row group at a time, so it is unpacked once, into small pieces in a scratch file."""

    def __init__(self, path: Path) -> None:
        self._digest = _digest_of([path])
        self._scratch = scratch_file(self)
        self._first_rows, self._offsets = [0], [0]  # Of each piece, and then of the end.
        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as parquet:
                names = parquet.schema_arrow.names
                for batch in parquet.iter_batches(batch_size=1024, use_threads=False):
                    self._store(_without_dictionaries(batch), path)
        except (pyarrow.ArrowException, OSError) as error:
            raise DataError(f"{path} cannot be read as Parquet: {error}") from error
        self._scratch.flush()
        if len(set(names)) < len(names):
            raise DataError(f"{path}: two columns are named {max(names, key=names.count)!r}. Rename one.")
        super().__init__(str(path), names, self._first_rows[-1])

    def fingerprint(self) -> str:
        return self._digest

    def _read(self, position: int) -> dict[str, Any]:
        piece = bisect_right(self._first_rows, position) - 1
        start, end = self._offsets[piece : piece + 2]
        batch = pyarrow.ipc.open_stream(os.pread(self._scratch.fileno(), end - start, start)).read_next_batch()
        return _with_plain_messages(batch.slice(position - self._first_rows[piece], 1).to_pylist()[0])

    def _store(self, batch: Any, path: Path) -> None:
        if batch.nbytes > _PIECE_SIZE and batch.num_rows > 1:
            for half in (batch.slice(0, batch.num_rows // 2), batch.slice(batch.num_rows // 2)):
                self._store(half, path)
            return
        if batch.nbytes > MAX_ROW_SIZE:
            place = f"{path}:row {self._first_rows[-1] + 1}"
            raise DataError(f"{place}: this row is over the limit of {MAX_ROW_SIZE >> 20} MiB.")
        with pyarrow.ipc.new_stream(self._scratch, batch.schema) as writer:
            writer.write_batch(batch)
        self._first_rows.append(self._first_rows[-1] + batch.num_rows)
        self._offsets.append(self._scratch.tell())


class HubRows(Rows):
    """One split of a data set that the `datasets` library loads, from the hub or from a folder."""

    def __init__(self, name: str, subset: str | None, split: str | None) -> None:
        import datasets  # Takes a second or two, which a run from files need not pay.

        label = f"{name}:{subset}" if subset else name
        try:
            splits = datasets.load_dataset(name, subset)
        except Exception as error:  # It raises a dozen unrelated kinds, from several libraries.
            raise DataError(f"The data set {label!r} cannot be loaded: {describe(error)}") from error
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise DataError(f"The data set {label!r} has no split {split!r}. {suggest(split, splits)}")
        self._dataset = splits[split]
        super().__init__(f"{label}@{split}", self._dataset.column_names, len(self._dataset))

    def fingerprint(self) -> str:
        return _digest_of(Path(file["filename"]) for file in self._dataset.cache_files)

    def _read(self, position: int) -> dict[str, Any]:
        return _with_plain_messages(self._dataset[position])


def _digest_of(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _without_dictionaries(batch: Any) -> Any:
    """Spell out pandas' categorical columns, whose whole dictionary would otherwise go into every piece."""
    columns = [
        column.dictionary_decode() if pyarrow.types.is_dictionary(column.type) else column for column in batch.columns
    ]
    return pyarrow.RecordBatch.from_arrays(columns, batch.schema.names)


def _with_plain_messages(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each message the keys of all others, as None. A chat template would take that for a tool call.

    Tools are padded in the same way, and the template would write each with the parameters of all others.
    """

    def is_chat(value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)

    return {name: _without_nulls(value) if name == "tools" or is_chat(value) else value for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        kept = "content" if "role" in value else None
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == kept}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
