"""The driver's side of the Megatron backend."""

from keelrl import Policy
from keelrl_megatron.backend import settings
from keelrl_megatron.backend.worker import MegatronWorker


class MegatronPolicy(Policy):
    """A transformers model, run by Megatron-Core with no conversion step."""

    worker_class = MegatronWorker
    supports_lora = supports_value_head = True

    def check_layout(self, world_size: int) -> None:
        settings.check(self.config, self.pretrained.hf_config, world_size)
