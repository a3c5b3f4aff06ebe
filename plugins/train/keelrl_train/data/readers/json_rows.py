"""Stream objects out of JSON: one to a line, one after another, or in one array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

from keelrl import DataError
from keelrl_train.data.readers.rows import MAX_ROW_DEPTH, MAX_ROW_SIZE, row_too_large
from keelrl_train.data.readers.spool import NumberedRow
from keelrl_train.text import open_text

_BLOCK = 1 << 18
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their byte-order marks.
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"this row is nested beyond the limit of {MAX_ROW_DEPTH} levels"


def json_rows(path: Path) -> Iterator[NumberedRow]:
    with open_text(path) as file:
        cursor = _Cursor(path, file)
        if cursor.take("["):
            yield from _array_items(cursor)
            if cursor.peek():
                cursor.fail("more follows the end of the array. Write one array of objects, or one object a line")
        while cursor.peek():
            yield cursor.read_row()


def _array_items(cursor: "_Cursor") -> Iterator[NumberedRow]:
    while not cursor.take("]"):
        if not cursor.peek():
            cursor.fail("the file ends before the array's closing ]")
        yield cursor.read_row()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            cursor.fail("a comma is missing before this row")


class _Cursor:
    """A position in a file, of which only a window is in memory."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.window, self.position, self.line = "", 0, 1
        self.decode = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_refuse_constant).raw_decode

    def peek(self) -> str:
        """Move past white space and return the next character, or nothing at the end of the file."""
        while not (found := _NOT_BLANK.search(self.window, self.position)):
            self._move_to(len(self.window))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def read_row(self) -> NumberedRow:
        if self.window[self.position] != "{":
            found = self.window[self.position : self.position + 40].partition("\n")[0]
            self.fail(f'a row must be a JSON object, such as {{"prompt": "..."}}, but here is {found!r}')
        row, end = self._decode_object()
        text, line = self.window[self.position : end], self.line
        if len(text) > MAX_ROW_SIZE:
            raise row_too_large(f"{self.path}:{line}")
        if text.count("{") + text.count("[") > MAX_ROW_DEPTH and _is_deeper(row, MAX_ROW_DEPTH):
            self.fail(_TOO_DEEP)
        if _SURROGATE_ESCAPE.search(text) and not _is_unicode(row):
            self.fail("this row has half of a character (a lone \\ud800-\\udfff), as when an emoji is cut in two")
        self._move_to(end)
        return line, row

    def fail(self, problem: str) -> NoReturn:
        raise DataError(f"{self.path}:{self.line}: {problem}.") from None

    def _decode_object(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return self.decode(self.window, self.position)
            except json.JSONDecodeError as error:
                may_be_cut_off = error.msg.startswith("Unterminated") or len(self.window) - error.pos < 16
                if may_be_cut_off and len(self.window) - self.position > MAX_ROW_SIZE:
                    raise row_too_large(f"{self.path}:{self.line}") from None
                before = self.window[self.position : error.pos]
                if not (may_be_cut_off and self._read_more()):
                    line, column = self.line + before.count("\n"), len(before) - before.rfind("\n")
                    self.fail(f"not valid JSON: {error.msg.removesuffix(' at')} at line {line}, column {column}")
            except RecursionError:
                self.fail(_TOO_DEEP)
            except ValueError as error:
                self.fail(str(error))

    def _move_to(self, position: int) -> None:
        self.line += self.window.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        rest = self.window[self.position :]
        more = self.file.read(max(_BLOCK, len(rest)))  # Doubling keeps the cost of a long row linear.
        self.window, self.position = rest + more, 0
        return bool(more)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*values, None], strict=False) if key != kept)
        raise ValueError(f"the key {repeated!r} appears twice in one object")
    return values


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON. Write null, a number or text")


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)


def _is_unicode(row: dict[str, Any]) -> bool:
    try:
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return False
    return True
