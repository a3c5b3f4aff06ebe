"""Read a run's YAML file and its command-line overrides into plain data.

ruamel.yaml reads it into nodes. Its own values would not do: `007` is 7 and `2024-01-01` a date, where a prompt or a
path needs the text, and the uses of an alias are one object, which an override would change everywhere.
"""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, CollectionEndEvent, CollectionStartEvent, MappingNode, Node, ScalarNode
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from keelrl import ConfigError, DataError
from keelrl.toolkit.text import open_text

MAX_CHARACTERS = 256 << 10
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with every alias expanded."""

SHORTHANDS = {
    "policy.optimizer": "name",
    "policy.scheduler": "name",
    "reward": "function",
    "environment": "factory",
    "agent": "function",
    "teacher": "model_name",
    "data.NAME": "source",
    "data.NAME.reward": "function",
}
"""The sections that may be given as one value, with the key that it stands for. `data.NAME` is any named source."""

_TOO_DEEP = f"nested beyond the limit of {MAX_DEPTH} levels"
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False, ".inf": float("inf")}
_DIGITS = r"(?:0|[1-9][0-9]{0,99}(?:_[0-9]{3}){0,30})"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


def read_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return the mapping in the file at `path`, with each `key.sub=value` of `overrides` applied in turn."""
    config = _parse(_read(Path(path)), str(path))
    if not isinstance(config, dict):
        found = "is empty" if config is None else f"holds {config!r:.60}"
        raise ConfigError(f"{path} must hold lines of `key: value`, but {found}.")
    return apply_overrides(config, overrides)


def apply_overrides(config: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Change `config` by each `key.sub=value` in turn, and return it."""
    for override in overrides:
        _apply(override, config)
    return config


def in_full(section: str, value: Any, default_key: str | None = None) -> Any:
    """Turn a section that was given as one value into the mapping that it stands for."""
    key = SHORTHANDS.get(re.sub(r"^data\.(train|eval)\.[^.]+", "data.NAME", section), default_key)
    return {key: value} if key and (isinstance(value, str | os.PathLike) or callable(value)) else value


def _read(path: Path) -> str:
    try:
        with open_text(path) as file:
            if len(text := file.read(MAX_CHARACTERS + 1)) <= MAX_CHARACTERS:
                return text
    except OSError as error:
        raise ConfigError(f"The config {path} cannot be read: {error.strerror}.") from error
    except DataError as error:
        raise ConfigError(str(error)) from error
    raise ConfigError(f"{path} is over the limit of {MAX_CHARACTERS >> 10} KiB for a config. Is it a data file?")


def _parse(text: str, source: str) -> Any:
    try:
        depth = 0
        for event in YAML(typ="base", pure=True).parse(text):  # Nodes do not say whether their tag was written.
            depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
            _require(depth <= MAX_DEPTH + 1, event, _TOO_DEEP)
            _require(not getattr(event, "tag", None), event, "tags are not allowed. If it is text, put it in quotes")
        document, counter = None, count(1)
        for node in YAML(typ="base", pure=True).compose_all(text):
            if (value := _value(node, 0, counter)) is not None:
                _require(document is None, node, "a second document begins here; a config is one")
                document = value
        return document
    except MarkedYAMLError as error:
        problem = "a tab stands where YAML needs spaces" if "'\\t'" in error.problem else error.problem
        if re.search(r"^\xa0|:\xa0", text, re.MULTILINE):
            problem += "; it has no-break spaces, as from a web page, where YAML needs plain ones"
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise ConfigError(f"{source}:{error.problem_mark.line + 1}: not valid YAML: {problem}{context}.") from error
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}:{line}: YAML does not allow the character {text[error.position]!r}.") from error


def _value(node: Node, depth: int, counter: Iterator[int]) -> Any:
    _require(depth <= MAX_DEPTH, node, _TOO_DEEP)
    _require(next(counter) <= MAX_VALUES, node, f"over the limit of {MAX_VALUES:,} values, with aliases expanded")
    if isinstance(node, ScalarNode):
        return node.value if node.style else _unquoted(node.value.strip())
    if not isinstance(node, MappingNode):
        return [_value(item, depth + 1, counter) for item in node.value]
    mapping: dict[str, Any] = {}
    for key, item in node.value:
        _require(isinstance(key, ScalarNode), key, "a key must be text. If this is a value, put it in quotes")
        _require(not key.value.startswith("\xa0"), key, "this line is not indented with spaces")
        _require(key.value.strip() not in mapping, key, f"the key {key.value!r} was already given")
        mapping[key.value.strip()] = _value(item, depth + 1, counter)
    merged = mapping.pop("<<", [])
    for base in merged if isinstance(merged, list) else [merged]:
        _require(isinstance(base, dict), node, "<< takes a mapping, or a list of them")
        mapping = base | mapping
    return mapping


def _require(holds: bool, place: Any, problem: str) -> None:
    if not holds:
        raise MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def _unquoted(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _apply(override: str, config: dict[str, Any]) -> None:
    label = f"The override {override[:80]!r}"
    dotted, equals, text = override.partition("=")
    *sections, last = keys = dotted.strip().lstrip("+").split(".")  # Hydra's users write +key for a new key.
    if not equals or not all(keys) or len(keys) > MAX_DEPTH:
        raise ConfigError(f"{label} must have the form key.sub=value, with at most {MAX_DEPTH} levels.")
    if not text:
        raise ConfigError(f"{label} has no value. Write {dotted}=null, or {dotted}=\"''\" for empty text.")
    holder: Any = config
    for depth, key in enumerate(sections, 1):
        slot = _slot(holder, key, label)
        inner = holder[slot] if isinstance(holder, list) else holder.get(slot)
        section = ".".join(part for part in sections[:depth] if not part.isdigit())
        inner = holder[slot] = {} if inner is None else in_full(section, inner, "name")
        if not isinstance(inner, dict | list):
            raise ConfigError(f"{label} goes into {key}, which is {inner!r} and has no keys.")
        holder = inner
    # Only brackets and quotes are parsed, so that `prompt=Answer: #1` is the text that it looks like.
    holder[_slot(holder, last, label)] = _parse(text, label) if text[0] in "[{\"'" else _unquoted(text)


def _slot(holder: dict[str, Any] | list[Any], key: str, label: str) -> Any:
    if isinstance(holder, dict):
        return key
    if key not in map(str, range(len(holder))):
        raise ConfigError(f"{label} goes into a list of {len(holder)}, counted from 0, which has no item {key}.")
    return int(key)
