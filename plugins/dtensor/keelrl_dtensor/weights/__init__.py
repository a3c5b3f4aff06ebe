"""This rank's part of each weight: loading, adapters, the update and the refit."""

from keelrl.lazy import lazy_exports

__getattr__ = lazy_exports(__name__)  # For the names of the released module that this package replaces.
