"""Join a torch.distributed group, under any launcher that sets torchrun's variables. Imports torch only to do so."""

from keelrl.distributed.process_group import (
    LOGGER,
    DistributedInitConfig,
    RNGConfig,
    get_local_rank_preinit,
    get_rank_safe,
    get_world_size_safe,
    print_rank_0,
    torch_distributed_init,
)

__all__ = [
    "LOGGER",
    "DistributedInitConfig",
    "RNGConfig",
    "get_local_rank_preinit",
    "get_rank_safe",
    "get_world_size_safe",
    "print_rank_0",
    "torch_distributed_init",
]
