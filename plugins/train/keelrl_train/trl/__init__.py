"""TRL 1.20's `GRPOConfig` and `GRPOTrainer`, translated to `keelrl_train.train`. trl itself is not needed."""

from keelrl_train.trl.settings import GRPOConfig
from keelrl_train.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
