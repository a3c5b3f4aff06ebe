"""Put one rank's part of a model together: split it, adapt it, shard it, and only then read its weights."""

from functools import partial
from typing import Any

import attrs
import torch
from torch import nn

from keelrl.toolkit.hf import VALUE_WEIGHT, load_value_head
from keelrl.toolkit.worker import Vocabulary, WorkerSetup
from keelrl_dtensor import compat
from keelrl_dtensor.config import DTensorConfig
from keelrl_dtensor.model import experts
from keelrl_dtensor.model.recompute import Recomputing
from keelrl_dtensor.model.runner import Runner
from keelrl_dtensor.model.value_head import ValueHead
from keelrl_dtensor.parallel.mesh import Mesh, shard
from keelrl_dtensor.parallel.tensor_parallel import Splits, split_model
from keelrl_dtensor.weights import loading, lora, tensors
from keelrl_dtensor.weights.tensors import SavedPart
from keelrl_dtensor.weights.weight import Weight


@attrs.frozen
class Assembly:
    runner: Runner
    blocks: list[nn.Module]
    recomputing: Recomputing
    vocabulary: Vocabulary
    pretrained_weights: list[Weight]
    adapter_weights: list[Weight]
    adapters: lora.Adapters | None


def assemble(setup: WorkerSetup, mesh: Mesh, device: torch.device, dtype: torch.dtype) -> Assembly:
    options, pretrained = setup.config.section("dtensor", DTensorConfig), setup.pretrained
    model = loading.build_skeleton(pretrained)
    parts = tensors.saved_parts(model)
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in parts}
    splits = Splits(Vocabulary(pretrained.vocab_size))
    if mesh.tensor is not None:
        splits = split_model(model, mesh.tensor, pretrained.vocab_size)
    adapters = setup.config.lora and lora.Adapters.inject(model, setup.config.lora, pretrained.name)

    describe = partial(_describe, splits, mesh)
    weights = [describe(owners[name], name.rpartition(".")[2], parts[name]) for name in parts]
    value_weights = []
    if setup.config.head == "value":
        lm_head, splits.vocabulary = model.get_output_embeddings(), Vocabulary(1)
        model.set_output_embeddings(head := ValueHead(lm_head.in_features))
        parts = {name: each for name, each in parts.items() if owners[name] is not lm_head}
        weights = [weight for weight in weights if weight.owner is not lm_head]
        value_weights = [describe(head, "weight", [SavedPart.all_of(VALUE_WEIGHT, head.weight.shape)])]
    adapter_weights = [describe(owner, "weight", [part]) for owner, part in adapters.factors()] if adapters else []

    runner, blocks = Runner(model), _find_blocks(model)
    recomputing = Recomputing(blocks)
    for unit in [*blocks, runner]:
        loading.allocate(unit, device)
        if mesh.fsdp is not None:
            shard(unit, mesh.fsdp, dtype, options.cpu_offload)
    if mesh.fsdp is None:
        runner.to(device)  # Buffers were made on the host. FSDP moves them itself.
        experts.follow_autocast(model)  # FSDP casts all weights itself.

    shards = [each for weight in weights for each in weight.shards()]
    loading.load_weights(pretrained, shards, parts, model.base_model_prefix, sharded=mesh.fsdp is not None)
    for weight in value_weights:
        load_value_head(pretrained.folder(), weight.shards())
    lora.initialise((each for weight in adapter_weights for each in weight.shards()), setup.config.seed)
    return Assembly(
        runner, blocks, recomputing, splits.vocabulary, weights + value_weights, adapter_weights, adapters or None
    )


def _describe(splits: Splits, mesh: Mesh, owner: nn.Module, attribute: str, parts: list[SavedPart]) -> Weight:
    tensor = getattr(owner, attribute)
    cut = splits.cuts.get(id(tensor))
    if isinstance(tensor, nn.Parameter):
        primary = mesh.is_first_copy and (cut is not None or mesh.tensor_rank == 0)
    else:
        primary = mesh.replica == 0 and mesh.leads_replica
    return Weight(owner, attribute, parts, cut, primary, has_partial_gradient=id(tensor) in splits.partial_gradients)


def _find_blocks(model: Any) -> list[nn.Module]:
    """Return the outermost repeated layers that share no parameter with the rest of the model."""
    names, blocks = compat.block_class_names(model), []

    def visit(module: nn.Module) -> None:
        for child in module.children():
            repeated = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
            if repeated and (not names or type(child).__name__ in names):
                blocks.append(child)
            else:
                visit(child)

    visit(model)
    uses: dict[int, int] = {}
    for _, parameter in model.named_parameters(remove_duplicate=False):
        uses[id(parameter)] = uses.get(id(parameter), 0) + 1
    return [block for block in blocks if all(uses[id(parameter)] == 1 for parameter in block.parameters())]
