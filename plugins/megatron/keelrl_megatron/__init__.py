"""The `megatron` backend, and Megatron-Core's set-up functions for use under plain `torchrun`."""

from typing import TYPE_CHECKING

from keelrl.lazy import lazy_exports

if TYPE_CHECKING:
    from keelrl_megatron.backend.policy import MegatronPolicy
    from keelrl_megatron.backend.worker import MegatronCheckpointEngineSendMixin
    from keelrl_megatron.config import MegatronConfig
    from keelrl_megatron.families.family import Family
    from keelrl_megatron.families.weights import Columns, QueryGroups, Rows, Vocabulary, Whole
    from keelrl_megatron.model.configs import GPTConfig, T5Config
    from keelrl_megatron.setup.models import _get_model_type, get_model_from_config
    from keelrl_megatron.setup.parallel import _initialize_tp_communicators, _set_random_seed, initialize_distributed

__all__ = [
    "Columns",
    "Family",
    "GPTConfig",
    "MegatronCheckpointEngineSendMixin",
    "MegatronConfig",
    "MegatronPolicy",
    "QueryGroups",
    "Rows",
    "T5Config",
    "Vocabulary",
    "Whole",
    "_get_model_type",
    "_initialize_tp_communicators",
    "_set_random_seed",
    "get_model_from_config",
    "initialize_distributed",
]

__getattr__ = lazy_exports(__name__)
