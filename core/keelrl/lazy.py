"""Re-export names from a package's root without importing their modules, and torch with them, at discovery."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from keelrl.compat import moved_names

__all__ = ["lazy_exports"]


def lazy_exports(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package` that takes each name in `modules` from the module given for it.

    It also finds the released names that have moved out of `package`.
    """

    def get(name: str) -> Any:
        if name not in modules:
            return moved_names(package)(name)
        module = import_module(modules[name], package)
        return module if module.__name__ == f"{package}.{name}" else getattr(module, name)

    return get
