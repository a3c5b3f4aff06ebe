"""A simulated GPU, and `keelrl simulate`. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from keelrl.lazy import lazy_exports

if TYPE_CHECKING:
    from keelrl_simulate.gpu.accelerator import simulated_gpu
    from keelrl_simulate.gpu.rules import DeviceError

__all__ = ["DeviceError", "simulated_gpu"]

__getattr__ = lazy_exports(__name__)
