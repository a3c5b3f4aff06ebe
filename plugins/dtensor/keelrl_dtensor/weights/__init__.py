"""This rank's part of each weight: loading, adapters, the update and the refit."""

from keelrl.compat import moved_names

__getattr__ = moved_names(__name__)
