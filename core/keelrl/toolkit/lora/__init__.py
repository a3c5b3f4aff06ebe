"""What LoRA is on every backend: which matrices it adapts, their factors' names and first values, and merging.

A backend adds the factors to its own layers, and yields them among its shards. docs/lora.md has the rest.
"""

from keelrl.toolkit.lora.dropout import Dropout
from keelrl.toolkit.lora.factors import factor_names, initialise, is_factor, merged
from keelrl.toolkit.lora.targets import Target, Targets

__all__ = ["Dropout", "Target", "Targets", "factor_names", "initialise", "is_factor", "merged"]
