"""The driver's side of the Megatron backend."""

import os
from collections.abc import Mapping

from keelrl import Policy
from keelrl_megatron.backend import settings
from keelrl_megatron.backend.worker import MegatronWorker


class MegatronPolicy(Policy):
    """A transformers model, run by Megatron-Core with no conversion step."""

    worker_class = MegatronWorker
    supports_lora = supports_value_head = True

    def worker_environment(self) -> Mapping[str, str]:
        """With one queue, a collective starts before the matmul that Megatron means it to overlap."""
        name, parallel = "CUDA_DEVICE_MAX_CONNECTIONS", self.config.parallel
        return {name: os.environ.get(name, "1")} if parallel.tensor * parallel.context > 1 else {}

    def check_layout(self, world_size: int) -> None:
        settings.check(self.config, self.pretrained.hf_config, world_size)
