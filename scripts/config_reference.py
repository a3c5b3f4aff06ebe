"""Print docs/configuration.md, from the config classes and the docstrings under their fields."""

import ast
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterator

import attrs

from keelrl import PolicyConfig, discovery
from keelrl.schema import unstructure
from keelrl_train import TrainConfig
from keelrl_train.config.sections import DataConfig
from keelrl_train.config.sources import SourceConfig

INTRODUCTION = """# Configuration

Every key of a file for `keelrl train`. The keys under `policy` are those of `keelrl.PolicyConfig`, which
`from_pretrained` takes as keywords. A plugin's section needs that plugin installed. An unknown key, or a value of the
wrong type, is an error that names it.

`make docs` generates this page from the config classes."""


def field_docs(cls: type) -> dict[str, str]:
    owners = [owner for owner in reversed(cls.__mro__) if attrs.has(owner)]
    body = [line for owner in owners for line in ast.parse(inspect.getsource(owner)).body[0].body]
    return {
        field.target.id: " ".join(after.value.value.split())
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def nested_class(kind: object) -> type | None:
    if isinstance(kind, type) and attrs.has(kind):
        return kind
    return next(filter(None, map(nested_class, typing.get_args(kind))), None)


def type_name(kind: object) -> str:
    if nested_class(kind):
        return "list of sections" if typing.get_origin(kind) is tuple else "section"
    text = kind.__name__ if type(kind) is type else str(kind)
    text = re.sub(r"Optional\[(.*)\]", r"\1 | None", re.sub(r"\b(typing|collections\.abc)\.", "", text))
    text = re.sub(r"Literal\[(.*?)\]", lambda choices: choices[1].replace("'", "").replace(",", " |"), text)
    text = re.sub(r"tuple\[(.*?)(, \.\.\.)?\]", r"list[\1]", text).replace("Mapping", "dict")
    return f"`{text}`".replace("None", "null").replace("|", r"\|")


def default_text(field: attrs.Attribute) -> str:
    if field.default is attrs.NOTHING:
        return "required"
    value = field.default.factory() if isinstance(field.default, attrs.Factory) else field.default
    return "" if attrs.has(type(value)) else f"`{json.dumps(unstructure(value))}`"


def tables(cls: type, path: str) -> Iterator[str]:
    docs, nested = field_docs(cls), {}
    rows = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for field in attrs.fields(attrs.resolve_types(cls)):
        if cls is TrainConfig and field.name == "sections":
            continue
        if cls is PolicyConfig and field.name == "sections":
            hook = "keelrl_config_sections"
            nested |= {name: discovery.load(hook, name) for name in discovery.names(hook)}
            continue
        rows.append(f"| `{field.name}` | {type_name(field.type)} | {default_text(field)} | {docs[field.name]} |")
        if section := nested_class(field.type):
            nested[field.name] = section
    if cls is TrainConfig:
        algorithms = {name: discovery.load("keelrl_algorithms", name) for name in discovery.names("keelrl_algorithms")}
        nested |= {name: kind.config_section for name, kind in algorithms.items() if kind.config_section}
    if cls is DataConfig:
        nested["train.NAME"] = SourceConfig
    yield f"## {f'`{path}`' if path else 'Top level'}\n\n" + "\n".join(rows)
    for name, section in nested.items():
        yield from tables(section, f"{path}.{name}".lstrip("."))


if __name__ == "__main__":
    print("\n\n".join([INTRODUCTION, *tables(TrainConfig, "")]))
