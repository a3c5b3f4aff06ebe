"""From a batch to micro-batches, each a prefix tree with no padding."""

from keelrl.compat import moved_names
from keelrl.toolkit.packing.pack import Pack
from keelrl.toolkit.packing.planner import Row

__all__ = ["Pack", "Row"]

__getattr__ = moved_names(__name__)
