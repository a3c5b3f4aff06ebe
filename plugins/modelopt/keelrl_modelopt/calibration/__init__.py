"""Find the ranges of a model's quantizers."""

from keelrl.compat import moved_names

__getattr__ = moved_names(__name__)
