"""Tell a file from a hub name, and pick its reader."""

import difflib
import os
import re
from pathlib import Path

from keelrl import DataError
from keelrl_train.data.readers.json_rows import json_rows
from keelrl_train.data.readers.rows import Rows
from keelrl_train.data.readers.spool import SpooledRows
from keelrl_train.data.readers.table_rows import table_rows

_TEXT_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_rows),
    **dict.fromkeys((".csv", ".tsv"), table_rows),
}
_FILE_SUFFIXES = {*_TEXT_READERS, ".parquet", ".txt", ".xlsx", ".xls", ".gz", ".zip", ".zst", ".arrow"}
_DATA_SET = re.compile(r"(?P<name>.+?)(?::(?P<subset>[\w.+-]+))?(?:@(?P<split>[\w.-]+))?", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_rows(source: str, *, split: str | None = None) -> Rows:
    """Open a JSONL, JSON, CSV, TSV or Parquet file, or a hub data set or its folder: `owner/name[:subset][@split]`.

    `split` is the one to take from a data set when `source` names none. A file has no splits, and ignores it.
    """
    parts = _DATA_SET.fullmatch(os.fspath(source))
    if parts is None:
        raise DataError("The name of a data file is empty.")
    try:
        path, named = Path(source).expanduser(), Path(parts["name"]).expanduser()
        if path.is_file():
            return _open_file(path)
        if named.is_file():
            raise DataError(f"{source}: a file has no subsets or splits. Write {parts['name']}.")
        if not named.is_dir() and not _is_hub_name(parts["name"]):
            raise _no_such_file(path)
    except (OSError, RuntimeError) as error:  # RuntimeError: ~ of a user who does not exist.
        raise DataError(f"{source} cannot be read: {error}") from error
    from keelrl_train.data.readers.arrow_rows import HubRows

    return HubRows(str(named), parts["subset"], parts["split"] or split)


def _open_file(path: Path) -> Rows:
    suffix = path.suffix.lower()
    if suffix in _TEXT_READERS:
        return SpooledRows(str(path), _TEXT_READERS[suffix](path))
    if suffix == ".parquet":
        from keelrl_train.data.readers.arrow_rows import ParquetRows

        return ParquetRows(path)
    raise DataError(f"{path}: a data file must be .jsonl, .json, .csv, .tsv or .parquet. Save it as one of these.")


def _is_hub_name(name: str) -> bool:
    path = Path(name)
    return bool(_HUB_NAME.fullmatch(name)) and path.suffix.lower() not in _FILE_SUFFIXES and not path.parent.is_dir()


def _no_such_file(path: Path) -> DataError:
    if path.exists():
        return DataError(f"{path} is not a regular file. Save the data to one.")
    neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    advice = "" if path.suffix else " A data set on the hub is written owner/name."
    for nearest in difflib.get_close_matches(path.name, neighbours, n=1):
        advice = f" Did you mean {path.parent / nearest}?"
    return DataError(f"There is no file {path}{'' if path.is_absolute() else f' in {Path.cwd()}'}.{advice}")
