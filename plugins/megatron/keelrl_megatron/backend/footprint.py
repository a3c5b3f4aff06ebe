"""What the Megatron backend holds on each device, for the memory plan."""

import torch

from keelrl.toolkit.memory import Footprint, ModelSizes
from keelrl.toolkit.worker import WorkerSetup
from keelrl_megatron.config import MegatronConfig


def footprint(setup: WorkerSetup, sizes: ModelSizes, world_size: int, dtype: torch.dtype) -> Footprint:
    config, options = setup.config, setup.config.section("megatron", MegatronConfig)
    parallel, value = config.parallel, dtype.itemsize
    model_ranks = parallel.tensor * parallel.pipeline
    held = (sizes.parameters - sizes.expert_parameters + sizes.expert_parameters // parallel.expert) // model_ranks
    share = sizes.adapter_parameters / sizes.parameters if config.lora else 1
    adam = setup.init_optimizer and config.optimizer.name == "adamw"
    updated = int(
        share * (sizes.parameters / world_size if adam and options.distributed_optimizer and not config.lora else held)
    )
    return Footprint(
        weights=held * value + (4 * updated if value < 4 else 0),
        gradients=int(4 * share * held) if setup.init_optimizer else 0,
        moments=8 * updated if adam else 0,
        reference=updated * value if setup.init_reference_model else 0,
        workspace=0 if config.lora else sizes.head_parameters * 2 * value // parallel.tensor,
        value_bytes=value,
        residual_bytes=value,
        always_recomputes=options.recompute == "layers",
        savings=("parallel.tensor, parallel.pipeline or parallel.expert, to split the model further",),
    )
