"""Keep the released names in `table` working. Importing `keelrl` makes the moved modules importable."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from types import ModuleType
from typing import Any, TypeVar

from keelrl.compat.table import MEMBERS, MODULES, NAMES

Class = TypeVar("Class", bound=type)


def moved_names(module: str) -> Callable[[str], Any]:
    """Return a `__getattr__` that finds the released names of `module` where they now are."""

    def get(name: str) -> Any:
        # The import system asks for a submodule before it imports it.
        is_submodule = f"{module}.{name}" in MODULES or _exists(name, vars(sys.modules[module]).get("__path__", ()))
        if not name.startswith("__") and not is_submodule:
            for home in map(import_module, MODULES.get(module, "").split()):
                if (home.__name__ != module or name in NAMES) and hasattr(home, NAMES.get(name, name)):
                    return getattr(home, NAMES.get(name, name))
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return get


def renamed_members(cls: Class) -> Class:
    """Give a class its released attributes, and its methods their released keywords."""
    renamed = MEMBERS[cls.__name__]
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and inspect.signature(member).parameters.keys() & renamed.values():
            setattr(cls, name, _with_old_keywords(member, renamed))
    for old, new in renamed.items():
        if hasattr(cls, new):
            setattr(cls, old, property(attrgetter(new)))
    return cls


def _with_old_keywords(method: Callable[..., Any], renamed: dict[str, str]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        return method(*args, **{renamed.get(key, key): value for key, value in keywords.items()})

    return call


def _exists(name: str, path: Sequence[str] | None) -> bool:
    """A folder that git left behind for its `__pycache__` would import as an empty package, but has no origin."""
    return bool(getattr(PathFinder.find_spec(name, path), "origin", None))


class _MovedModules(Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, *_target: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MODULES and not _exists(name, path) else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = moved_names(module.__name__)


sys.meta_path.insert(0, _MovedModules())
