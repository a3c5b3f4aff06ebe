"""A run's keys, and reading them from a file, a dict or keywords."""

from keelrl.compat import moved_names

__getattr__ = moved_names(__name__)
