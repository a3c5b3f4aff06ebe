"""Keep the parsed rows of a text file on disk: memory stays flat, and a later edit of the file cannot reach a run."""

import hashlib
import marshal
import os
import struct
import tempfile
import weakref
from collections.abc import Iterable
from typing import IO, Any

from keelrl import DataError
from keelrl_train.data.readers.rows import MAX_COLUMNS, Rows

NumberedRow = tuple[int, dict[str, Any]]

_ENTRY = struct.Struct("<QQQ")  # A row's offset, size and line.
_MARSHAL_VERSION = 2  # The last in which equal values always give equal bytes, as the fingerprint needs.


def scratch_file(owner: object) -> IO[bytes]:
    """Open a file with no name, which lasts as long as `owner`."""
    file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class SpooledRows(Rows):
    """Rows that were each checked once, at the start, so that no bad line can end a run halfway."""

    def __init__(self, source: str, rows: Iterable[NumberedRow]) -> None:
        self._values, self._index = scratch_file(self), scratch_file(self)
        self._digest = hashlib.sha256()
        columns: dict[str, Any] = {}
        offset = 0
        for line, row in rows:
            # Only plain values that we have parsed are marshalled: no byte of the user's file is loaded as it is.
            packed = marshal.dumps(row, _MARSHAL_VERSION)
            self._values.write(packed)
            self._index.write(_ENTRY.pack(offset, len(packed), line))
            self._digest.update(packed)
            offset += len(packed)
            columns |= row
            if len(columns) > MAX_COLUMNS:
                raise DataError(f"{source}:{line}: the file is over the limit of {MAX_COLUMNS} columns.")
        self._values.flush()
        self._index.flush()
        super().__init__(source, list(columns), self._index.tell() // _ENTRY.size)

    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def _read(self, position: int) -> dict[str, Any]:
        offset, size, _ = self._entry(position)
        return dict(marshal.loads(os.pread(self._values.fileno(), size, offset)))

    def _place(self, position: int) -> str:
        return str(self._entry(position)[2])

    def _entry(self, position: int) -> tuple[int, ...]:
        return _ENTRY.unpack(os.pread(self._index.fileno(), _ENTRY.size, position * _ENTRY.size))
