"""Refit by NCCL or gloo broadcasts, in groups of their own."""

from typing import TYPE_CHECKING

from keelrl.lazy import lazy_exports

if TYPE_CHECKING:
    from keelrl_checkpoint_collective.engine import CollectiveEngine

__all__ = ["CollectiveEngine"]

__getattr__ = lazy_exports(__name__)
