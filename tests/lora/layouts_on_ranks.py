"""LoRA at each layout, in one launch. `test_layouts.py` runs this file under torchrun."""

import pytest
import torch.distributed as dist

import keelrl
from keelrl.testing import tiny_model
from keelrl.testing.batches import MixedLoss, branching_batch
from keelrl.toolkit import checkpoint
from tests.lora.checks import OPTIMIZER, assert_same_weights, check_lora, train_with_dropout

TENSOR = {"parallel": {"tensor": 2}}
LAYOUTS = {
    "dtensor, data, mixture": ("dtensor", "qwen3_moe", {}, {}),
    "dtensor, tensor, biases": ("dtensor", "llama", {"attention_bias": True, "mlp_bias": True}, TENSOR),
    "dtensor, tensor, latent mixture": ("dtensor", "deepseek_v3", {}, TENSOR),
    "megatron, tensor, gated mixture": ("megatron", "qwen2_moe", {}, TENSOR),
    "megatron, tensor, latent mixture": ("megatron", "deepseek_v3", {}, TENSOR),
    "megatron, tensor, whole experts": ("megatron", "gpt_oss", {}, TENSOR),
    "megatron, tensor, one key head, whole tokens": (
        "megatron",
        "llama",
        {"num_key_value_heads": 1},
        TENSOR | {"megatron": {"sequence_parallel": False}, "lora": {"target_modules": ["v_proj", "down_proj"]}},
    ),
    "megatron, pipeline, tied": ("megatron", "qwen3", {"tie_word_embeddings": True}, {"parallel": {"pipeline": 2}}),
    "megatron, expert": ("megatron", "qwen3_moe", {}, {"parallel": {"expert": 2}}),
}


def shared_model(folder, architecture, **overrides):
    if dist.get_rank() == 0:
        tiny_model(architecture, folder, **overrides)
    dist.barrier()
    return folder


@pytest.mark.parametrize("name", LAYOUTS)
def test_lora_equals_peft(name, cluster, shared_path):
    backend, architecture, overrides, keys = LAYOUTS[name]
    check_lora(shared_model(shared_path / "model", architecture, **overrides), shared_path, cluster, backend, **keys)


def test_dropout_is_the_same_at_every_layout(cluster, shared_path):
    model = shared_model(shared_path / "model", "llama")
    layouts = [("dtensor", "data"), ("dtensor", "tensor"), ("dtensor", "context"), ("megatron", "tensor")]
    exports = [
        train_with_dropout(
            model, shared_path / f"{backend} {dim}", cluster, backend, parallel={} if dim == "data" else {dim: 2}
        )
        for backend, dim in layouts
    ]
    for export in exports[1:]:
        assert_same_weights(export, exports[0])


def test_a_base_in_bfloat16_has_one_fingerprint_and_exports_exactly(cluster, shared_path):
    model, keys = shared_model(shared_path / "model", "qwen3"), {"precision": "bfloat16", "optimizer": OPTIMIZER}
    keys["lora"] = {"target_modules": ["q_proj"]}
    with keelrl.load_backend("dtensor").from_pretrained(model, cluster, **keys) as policy:
        assert policy.workers.call(lambda worker: worker.route.obstacle) == [None, None]
        policy.train(branching_batch(101), MixedLoss())
        policy.save_checkpoint(shared_path / "state")
        policy.export_hf(shared_path / "fsdp")
    keys |= {**TENSOR, "weights_path": shared_path / "state"}
    with keelrl.load_backend("megatron").from_pretrained(model, cluster, **keys) as policy:
        policy.export_hf(shared_path / "megatron")
    assert_same_weights(shared_path / "fsdp", shared_path / "megatron", atol=1e-6)
    before, after = (checkpoint.read_weights(folder) for folder in (model, shared_path / "fsdp"))
    assert all(before[name].equal(after[name]) != ("q_proj" in name) for name in before)
