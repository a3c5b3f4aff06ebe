"""The generator `vllm`. Importing this package imports neither torch nor vLLM."""

from typing import TYPE_CHECKING

from keelrl.lazy import lazy_exports
from keelrl_vllm.config import VllmConfig

if TYPE_CHECKING:
    from keelrl_vllm.generator import VllmGeneration

__all__ = ["VllmConfig", "VllmGeneration"]

__getattr__ = lazy_exports(__name__)
