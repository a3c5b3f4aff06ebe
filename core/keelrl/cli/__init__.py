"""The `keelrl` command."""

from keelrl.cli.app import main
from keelrl.compat import moved_names

__all__ = ["main"]

__getattr__ = moved_names(__name__)
