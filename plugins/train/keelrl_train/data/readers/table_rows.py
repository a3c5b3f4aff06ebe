"""Stream rows out of CSV and TSV. Every value stays the text that was typed."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from keelrl import DataError
from keelrl_train.data.readers.rows import MAX_COLUMNS, MAX_ROW_SIZE, row_too_large
from keelrl_train.data.readers.spool import NumberedRow
from keelrl_train.data.readers.table_header import Layout, find_layout
from keelrl_train.text import LOGGER, open_text

_TOTALS = re.compile(r"\s*(?:grand )?totals?:?\s[-\d\s.,]*", re.IGNORECASE)
_QUOTING = 'Put a value that has a separator, a quote or a line break in double quotes, and write " as "".'


def table_rows(path: Path) -> Iterator[NumberedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))  # Ours, which names the line, comes first.
    with open_text(path) as file:
        start = file.read(1 << 18)
        if not start.strip():
            return
        layout = find_layout(start)
        if layout is None:
            raise DataError(f"{path}:1: found no header. The first row must name the columns, as in prompt,answer.")
        if layout.has_title:
            LOGGER.warning("%s:%d is taken as the header; what is above it is left out.", path, layout.header_line)
        file.seek(0)
        yield from _named(_records(path, file, layout), path)


def _records(path: Path, file: TextIO, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and each row that is not blank, with the line on which it begins."""
    for _ in range(layout.header_line - 1):
        file.readline()
    line, size = layout.header_line, 0

    def lines() -> Iterator[str]:
        nonlocal size
        while text := file.readline(MAX_ROW_SIZE + 1):
            size += len(text)
            if size > MAX_ROW_SIZE:
                raise row_too_large(f"{path}:{line}")
            yield text

    reader = csv.reader(lines(), delimiter=layout.separator, skipinitialspace=layout.padded, strict=True)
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
