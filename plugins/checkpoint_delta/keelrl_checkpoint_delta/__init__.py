"""Refit with only the values that changed, over any other transport."""

from typing import TYPE_CHECKING

from keelrl.lazy import lazy_exports

if TYPE_CHECKING:
    from keelrl_checkpoint_delta.engine import DeltaEngine

__all__ = ["DeltaEngine"]

__getattr__ = lazy_exports(__name__)
