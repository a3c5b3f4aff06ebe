"""Open a text file in whatever encoding an editor or a spreadsheet gave it."""

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from keelrl import DataError

LOGGER = logging.getLogger("keelrl.train")

_BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY_STARTS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1\x15": "Parquet",
}
# Windows-1252 would decode almost anything. These show that it is the wrong guess: a UTF-8 character,
# a byte that it lacks, or a run of accented letters such as no Western language has.
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d]|[\xa1-\xff]{4}",
)


def open_text(path: Path) -> TextIO:
    """Open `path` for reading, with every kind of line end turned into a newline."""
    return path.open(encoding=_encoding_of(path))


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    for signature, kind in _BINARY_STARTS.items():
        if start.startswith(signature):
            raise DataError(f"{path} is {kind}, not text. Save it as plain UTF-8 text, or correct its extension.")
    declared = _declared_encoding(start)
    line = _first_undecodable_line(path, declared or "utf-8")
    if line is None:
        return declared or "utf-8"
    if declared or any(_NOT_WESTERN.search(block) for block in _blocks(path)):
        expected = declared.removesuffix("-sig").upper() if declared else "UTF-8 or Windows-1252"
        raise DataError(f"{path}:{line}: the file is not {expected} throughout. Save it as UTF-8.")
    LOGGER.warning("%s:%d is not UTF-8, so the file is read as Windows-1252.", path, line)
    return "cp1252"


def _declared_encoding(start: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte beside each of the first few ASCII characters.
    even, odd = start[0:16:2].count(0), start[1:16:2].count(0)
    if max(even, odd) >= 2 and min(even, odd) == 0:
        return "utf-16-be" if even else "utf-16-le"
    return None


def _first_undecodable_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in _blocks(path):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(error.encoding, "replace").count("\n")
    return None


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            yield block
