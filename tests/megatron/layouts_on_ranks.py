"""Options and models that meet a layout in a way of their own. `test_on_ranks.py` launches this under torchrun."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import keelrl
from keelrl.layout import Box
from tests.lora.checks import assert_same_weights, check_lora, train_with_dropout
from tests.lora.layouts_on_ranks import shared_model
from tests.megatron.parity import (
    assert_balances,
    assert_calibrates,
    assert_matches,
    assert_reads_experts_in_place,
    rows,
    write_model,
)

DEEP = {"num_hidden_layers": 5, "tie_word_embeddings": True}
BIASED = {"attention_bias": True, "mlp_bias": True, "pad_token_id": 3}
TWO_RANKS = {
    "latent tensor": ("deepseek_v3", {}, {"tensor": 2}, {}),
    "latent tensor, plain queries": ("deepseek_v3", {"q_lora_rank": None}, {"tensor": 2}, {"recompute": "attention"}),
    "latent context": ("deepseek_v3", {}, {"context": 2}, {}),
    "latent pipeline": ("deepseek_v3", {}, {"pipeline": 2}, {}),
    "latent experts": ("deepseek_v3", {}, {"expert": 2}, {"recompute": "layers", "overlap_grad_reduce": True}),
    "mixture tensor": ("qwen3_moe", {}, {"tensor": 2}, {}),
    "shared expert's gate, tensor": ("qwen2_moe", {}, {"tensor": 2}, {}),
    "whole experts, tensor": ("gpt_oss", {}, {"tensor": 2}, {}),
    "stacked experts, split optimizer": ("gpt_oss", {}, {"context": 2}, {}),
    "biases, whole sequences": ("llama", BIASED, {"tensor": 2}, {"sequence_parallel": False}),
    "biases, split sequences": ("llama", BIASED, {"tensor": 2}, {"recompute": "layers"}),
    "head norms, whole sequences": ("qwen3", {}, {"tensor": 2}, {"sequence_parallel": False}),
    "one kv head": ("qwen3", {"num_key_value_heads": 1}, {"tensor": 2}, {}),
    "window context": ("mistral", {"sliding_window": 4}, {"context": 2}, {"recompute": "attention"}),
    "uneven stages": ("qwen2", DEEP, {"pipeline": 2}, {"layers_per_stage": [1, 4], "recompute": "layers"}),
    "uneven virtual stages": ("llama", DEEP, {"pipeline": 2}, {"virtual_stages": 2}),
    "whole optimizer": ("llama", {}, {}, {"distributed_optimizer": False, "overlap_grad_reduce": True}),
}
FOUR_RANKS = {
    "tensor, experts": ("deepseek_v3", {}, {"tensor": 2, "expert": 2}, {}),
    "tensor, whole experts": ("gpt_oss", {}, {"tensor": 2, "expert": 2}, {}),
    "a stage without experts": ("deepseek_v3", {}, {"pipeline": 2, "expert": 2}, {}),
    "context, experts": ("qwen3_moe", {}, {"context": 2, "expert": 2}, {}),
    "experts, replicas": ("qwen3_moe", {}, {"expert": 2}, {}),
    "tensor, context": ("qwen3", {}, {"tensor": 2, "context": 2}, {}),
    "tensor, replicas": ("qwen2", {}, {"tensor": 2}, {}),
    "virtual stages, replicas": ("llama", DEEP, {"pipeline": 2}, {"virtual_stages": 2, "overlap_grad_reduce": True}),
    "four stages": ("llama", DEEP | {"num_hidden_layers": 9}, {"pipeline": 4}, {"virtual_stages": 2}),
}
CASES = {2: TWO_RANKS, 4: FOUR_RANKS}[keelrl.distributed.get_world_size_safe()]


@pytest.mark.parametrize("case", CASES)
def test_a_layout_matches_transformers(case, cluster, shared_path):
    model_type, overrides, parallel, options = CASES[case]
    folder = shared_path / "model"
    model = write_model(folder, model_type, **overrides)
    assert_matches(model, folder, cluster, parallel=parallel, megatron=options)


def test_experts_are_not_copied_from_the_distributed_optimizer_s_buffer(cluster, shared_path, monkeypatch):
    assert_reads_experts_in_place(shared_path / "model", monkeypatch, cluster, parallel={"expert": 2})


@pytest.mark.acceptance
@pytest.mark.parametrize("parallel", [{}, {"tensor": 2}, {"context": 2}, {"pipeline": 2}], ids=str)
def test_a_layout_matches_compiled(parallel, cluster, shared_path):
    model, options = write_model(shared_path / "model", "qwen3"), {"overlap_grad_reduce": True}
    assert_matches(model, shared_path / "model", cluster, parallel=parallel, megatron=options, compile=True)


@pytest.mark.parametrize("split", ["tensor", "context", "expert", "pipeline"])
def test_the_load_balancing_loss(split, cluster, shared_path):
    assert_balances(shared_path / "model", cluster, parallel={split: 2}, megatron={"recompute": "layers"})


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_kv_scales(split, cluster, shared_path):
    assert_calibrates(shared_path / "model", cluster, parallel={split: 2})


def test_a_second_layout_or_a_lone_worker_is_refused_and_harms_nothing(cluster, shared_path):
    write_model(shared_path, "llama")
    backend = keelrl.load_backend("megatron")
    with backend.from_pretrained(shared_path, cluster, parallel={"tensor": 2}) as policy:
        before = policy.get_logprobs(rows())["logprobs"]
        with pytest.raises(keelrl.KeelError, match="one layout"):
            backend.from_pretrained(shared_path, cluster, parallel={"pipeline": 2})
        with pytest.raises(keelrl.ConfigError, match="TorchrunCluster"):
            backend.from_pretrained(shared_path)
        assert policy.get_logprobs(rows())["logprobs"].equal(before)


@pytest.mark.parametrize("split", ["expert", "tensor", "pipeline"])
def test_a_refit_selects_what_each_destination_holds(split, cluster, shared_path):
    write_model(shared_path, "deepseek_v3")
    stored, rank = load_file(shared_path / "model.safetensors"), torch.distributed.get_rank()
    bias, scale = "model.layers.1.mlp.gate.e_score_correction_bias", "model.layers.0.self_attn.k_scale"
    # Each destination holds an expert of the other rank, and half of the rows of the queries.
    expert, queries = (
        f"model.layers.1.mlp.experts.{7 - 7 * (rank % 2)}.up_proj.weight",
        "model.layers.0.self_attn.q_b_proj.weight",
    )
    layout = {name: Box.whole(stored[name].shape) for name in (bias, expert)}
    layout |= {queries: Box((28 * (rank % 2), 0), (28, 12)), scale: Box.whole((1,))}

    def selection(worker):
        worker.checkpoint_engine = SimpleNamespace(get_target_weight_layout=lambda: layout, finalize=lambda: None)
        return {name: tensor.clone() for name, tensor in worker._checkpoint_engine_weight_iterator({scale: 0.5})}

    keys = {"parallel": {split: 2}, "precision": "bfloat16"}
    with keelrl.load_backend("megatron").from_pretrained(shared_path, cluster, **keys) as policy:
        selected = policy.workers.call(selection)[rank]
    expected = {name: stored[name][layout[name].slices()].bfloat16() for name in (expert, queries)}
    torch.testing.assert_close(selected, expected | {bias: stored[bias], scale: torch.tensor([0.5])}, atol=0, rtol=0)


def test_lora_under_tensor_parallelism(cluster, shared_path):
    model = shared_model(shared_path / "model", "qwen2_moe")
    check_lora(model, shared_path, cluster, "megatron", parallel={"tensor": 2})


def test_lora_s_dropout_is_the_same_in_a_prefix_that_runs_once(cluster, shared_path):
    model = shared_model(shared_path / "model", "llama")
    keys = {"parallel": {"tensor": 2}, "megatron": {"recompute": "layers"}, "max_tokens_per_micro_batch": 60}
    assert_same_weights(
        train_with_dropout(model, shared_path / "once", cluster, "megatron", **keys),
        train_with_dropout(model, shared_path / "apart", cluster, "dtensor", share_prefixes=False),
    )
