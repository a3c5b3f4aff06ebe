"""Find the ranges of a model's quantizers."""

from keelrl.lazy import lazy_exports

__getattr__ = lazy_exports(__name__)  # For the names of the released module that this package replaces.
