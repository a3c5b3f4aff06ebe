"""Stream rows out of CSV and TSV. Every value stays the text that was typed.

pyarrow's reader knows no line numbers, and lets a quote that is never closed swallow the rows after it.
"""

import csv
import io
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from keelrl import DataError
from keelrl_train.data.readers.rows import MAX_COLUMNS, MAX_ROW_SIZE, TOO_LARGE, NumberedRow
from keelrl_train.data.readers.table_header import Layout, find_layout

LOGGER = logging.getLogger("keelrl.train")

_TOTALS = re.compile(r"\s*(?:grand )?totals?:?\s[-\d\s.,]*", re.IGNORECASE)
_QUOTING = 'Put a value that has a separator, a quote or a line break in double quotes, and write " as "".'


def table_rows(file: TextIO, path: Path) -> Iterator[NumberedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))  # Ours, which names the line, comes first.
    start = file.read(1 << 18)
    if not start.strip():
        return
    layout = find_layout(start)
    if layout is None:
        raise DataError(f"{path}:1: found no header. The first row must name the columns, as in prompt,answer.")
    if layout.has_title:
        LOGGER.warning("%s:%d is taken as the header; what is above it is left out.", path, layout.header_line)
    rest = iter(lambda: file.readline(MAX_ROW_SIZE + 1), "")
    lines = chain(io.StringIO(start + next(rest, "")), rest)
    yield from _named(_records(islice(lines, layout.header_line - 1, None), path, layout), path)


def _records(lines: Iterator[str], path: Path, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and each row that is not blank, with the line on which it begins."""
    line, size = layout.header_line, 0

    def limited(text: str) -> str:
        nonlocal size
        if (size := size + len(text)) > MAX_ROW_SIZE:
            raise DataError(f"{path}:{line}: {TOO_LARGE}. Is a closing quote missing?")
        return text

    reader = csv.reader(map(limited, lines), delimiter=layout.separator, skipinitialspace=layout.padded, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line, size = layout.header_line + reader.line_num, 0
    except csv.Error as error:
        raise DataError(f"{path}:{line}: a quote in this row is not closed where its value ends. {_QUOTING}") from error


def _named(records: Iterator[tuple[int, list[str]]], path: Path) -> Iterator[NumberedRow]:
    header_line, header = next(records)
    names = _column_names(header, f"{path}:{header_line}")
    has_gaps = "" in names
    line, cells = header_line, header
    for line, cells in records:
        if len(cells) != len(names) or has_gaps:
            _check_shape(cells, names, f"{path}:{line}")
        if cells == header:
            raise DataError(f"{path}:{line}: the header appears again, as when files are joined. Remove this line.")
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)
        yield line, row
    if len(cells) > 1 and _TOTALS.fullmatch(" ".join(cells)):
        raise DataError(f"{path}:{line}: the last row looks like a spreadsheet's totals. Remove it, or move it up.")


def _column_names(header: list[str], place: str) -> list[str]:
    names = [cell.strip().strip('"').strip().lower() for cell in header]
    while names and not names[-1]:
        names.pop()
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{place}: the header is over the limit of {MAX_COLUMNS} columns.")
    for name in filter(None, names):
        if names.count(name) > 1:
            raise DataError(f"{place}: two columns are named {name!r}, case and spaces aside. Rename one.")
    return names


def _check_shape(cells: list[str], names: list[str], place: str) -> None:
    if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
        raise DataError(f"{place}: the header names {len(names)} columns, but this row has {len(cells)}. {_QUOTING}")
    # The first column may lack a name: pandas and R write their row numbers so.
    for index in range(1, len(names)):
        if not names[index] and cells[index].strip():
            raise DataError(f"{place}: column {index + 1} has a value, but no name in the header.")
