"""Refit on one machine, through shared memory or CUDA IPC."""

from typing import TYPE_CHECKING

from keelrl.lazy import lazy_exports

if TYPE_CHECKING:
    from keelrl_checkpoint_ipc.engine import IpcEngine

__all__ = ["IpcEngine"]

__getattr__ = lazy_exports(__name__)
