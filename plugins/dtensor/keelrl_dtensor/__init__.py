"""The `dtensor` backend: any transformers causal language model, on one device or sharded."""

from typing import TYPE_CHECKING

from keelrl import LoraConfig
from keelrl.lazy import lazy_exports
from keelrl_dtensor.config import DTensorConfig

if TYPE_CHECKING:
    from keelrl_dtensor.generator import HfGeneration
    from keelrl_dtensor.policy import HfPolicy
    from keelrl_dtensor.weights.refit import DTensorCheckpointEngineSendMixin

__all__ = ["DTensorCheckpointEngineSendMixin", "DTensorConfig", "HfGeneration", "HfPolicy", "LoraConfig"]

__getattr__ = lazy_exports(__name__)
