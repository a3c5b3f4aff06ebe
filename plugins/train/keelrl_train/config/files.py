"""Read a run's YAML file and its command-line overrides into plain data.

PyYAML parses, but the values are built here: its own loaders follow YAML 1.1, where `2e-5` is text and `010` is 8,
keep the last of two equal keys, and expand aliases without limit.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from keelrl import ConfigError, DataError
from keelrl_train.text import open_text

MAX_CHARACTERS = 256 << 10
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with every alias expanded."""

SHORTHANDS = {"policy.optimizer": "name", "policy.scheduler": "name", "reward": "function", "environment": "factory"}
"""The sections that may be given as one value, with the key that it stands for."""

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


def _read(path: Path) -> str:
    try:
        if path.stat().st_size <= 4 * MAX_CHARACTERS:  # No encoding takes more bytes for a character.
            with open_text(path) as file:
                if len(text := file.read()) <= MAX_CHARACTERS:
                    return text
    except OSError as error:
        raise ConfigError(f"The config {path} cannot be read: {error.strerror}.") from error
    except DataError as error:
        raise ConfigError(str(error)) from error
    raise ConfigError(f"{path} is over the limit of {MAX_CHARACTERS >> 10} KiB for a config. Is it a data file?")


def _parse(text: str, source: str) -> Any:
    try:
        return _Builder(yaml.parse(text, yaml.SafeLoader), source).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "a tab stands where YAML needs spaces" if "'\\t'" in str(error.problem) else error.problem
        if re.search(r"^\xa0|:\xa0", text, re.MULTILINE):
            problem = f"{problem}; it has no-break spaces, as from a web page, where YAML needs plain ones"
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise ConfigError(f"{source}:{line}: not valid YAML: {problem}{context}.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}:{line}: YAML does not allow the character {text[error.position]!r}.") from error


def _unquoted(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


class _Builder:
    """Builds values from the parser's events, and stops at the first one that passes a limit."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self.events, self.source = events, source
        self.anchors: dict[str, Any] = {}
        self.values = 0

    def document(self) -> Any:
        document = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self.events), depth=0)
                if value is not None and document is not None:
                    self._fail(event, "a second document begins here; a config is one")
                document = document if value is None else value
        return document

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                self._fail(event, f"*{event.anchor} refers to no finished value. If it is text, put it in quotes")
            return self._copy(self.anchors[event.anchor], event, depth)
        self._count(event, depth)
        if event.tag is not None:
            self._fail(event, f"tags such as {event.tag} are not allowed. If it is text, put it in quotes")
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until_end()]
        else:
            value = event.value if event.style else _unquoted(event.value.strip())
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        starts: dict[str, Any] = {}
        for event in self._until_end():
            if not isinstance(event, yaml.ScalarEvent):
                self._fail(event, "a key must be text. If this is a value that begins with {, put it in quotes")
            if event.value.startswith("\xa0"):
                self._fail(event, "this line is indented with no-break spaces, as from a web page. Use plain ones")
            key = event.value.strip()
            if key in starts:
                self._fail(event, f"the key {key!r} was already given on line {starts[key].start_mark.line + 1}")
            starts[key] = event
            mapping[key] = self._value(next(self.events), depth)
        merged = mapping.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                self._fail(starts["<<"], "<< takes a mapping, or a list of them")
            mapping = base | mapping
        return mapping

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _copy(self, value: Any, alias: Any, depth: int) -> Any:
        """Expand an alias into a value of its own, so that overriding one use leaves the others alone."""
        self._count(alias, depth)
        if isinstance(value, dict):
            return {key: self._copy(item, alias, depth + 1) for key, item in value.items()}
        return [self._copy(item, alias, depth + 1) for item in value] if isinstance(value, list) else value

    def _count(self, event: Any, depth: int) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            self._fail(event, f"nested beyond the limit of {MAX_DEPTH} levels")
        if self.values > MAX_VALUES:
            self._fail(event, f"over the limit of {MAX_VALUES:,} values, with aliases expanded")

    def _fail(self, event: Any, problem: str) -> NoReturn:
        raise ConfigError(f"{self.source}:{event.start_mark.line + 1}: {problem}.")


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
        if inner is None or isinstance(inner, str):
            section = ".".join(part for part in sections[:depth] if not part.isdigit())
            inner = holder[slot] = {} if inner is None else {SHORTHANDS.get(section, "name"): inner}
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
