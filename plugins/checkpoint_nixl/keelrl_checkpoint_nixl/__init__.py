"""Refit by NIXL reads, through buckets or straight into place."""

from typing import TYPE_CHECKING

from keelrl.lazy import lazy_exports
from keelrl_checkpoint_nixl.plugin import maybe_preinit_nixl_checkpoint_engine

if TYPE_CHECKING:
    from keelrl_checkpoint_nixl.engine import NixlEngine

__all__ = ["NixlEngine", "maybe_preinit_nixl_checkpoint_engine"]

__getattr__ = lazy_exports(__name__)
