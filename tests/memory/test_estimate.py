"""The plan's arithmetic against the simulated GPU's count of bytes, at real widths."""

import pytest
import torch

import keelrl
from keelrl_simulate import simulated_gpu
from tests.memory.support import GIB, qwen3


def loss(logprobs, data, _rows, tokens):
    return ((logprobs + data["entropy"]) * data["token_mask"]).sum() / tokens, {}


loss.needs_entropy = True


@pytest.mark.parametrize(
    ("backend", "size", "gib", "prompt", "length", "keys", "recomputes"),
    [
        ("dtensor", "0.6B", 80, 256, 2200, {}, False),
        ("dtensor", "0.6B", 10, 12000, 16384, {}, True),
        ("dtensor", "8B", 24, 1024, 32768, {"lora": {}}, True),
        ("dtensor", "8B", 17, 1024, 16384, {"dtensor": {"cpu_offload": True}}, True),
        ("megatron", "0.6B", 11, 1024, 16384, {}, True),
    ],
)
def test_a_step_stays_within_the_budget(backend, size, gib, prompt, length, keys, recomputes, tmp_path):
    data = keelrl.BatchedDataDict.from_sequences([[5] * prompt + [row] * (length - prompt) for row in (6, 7)])
    data["token_mask"] = (torch.arange(length) >= prompt).expand(2, -1)
    keys = keys | {"hf_config_overrides": {"num_hidden_layers": 4}}
    with simulated_gpu(memory=gib * GIB, shapes_only=True) as gpu:
        gpu.reset()
        with keelrl.load_backend(backend).from_pretrained(qwen3(size, tmp_path), **keys) as policy:
            plan = policy.memory_plan
            policy.workers.call(lambda worker: [*worker.moment_shards("exp_avg"), *worker.moment_shards("exp_avg_sq")])
            policy.get_reference_policy_logprobs(data.slice(0, 1))
            policy.train(data, loss)
    assert (length > plan.micro_batch_tokens) == recomputes
    assert gpu.ledger.peak <= plan.budget
    assert not recomputes or gpu.ledger.peak > 0.5 * plan.budget, "The case is not tight enough to show anything."


@pytest.mark.parametrize(("architecture", "lora"), [("gemma2", None), ("gpt_oss", {})])
def test_caps_and_sinks_cost_little_more_than_plain_attention(architecture, lora, tiny):
    def peak(name):
        model = tiny(name, max_position_embeddings=4096)
        with (
            simulated_gpu(shapes_only=True) as gpu,
            keelrl.load_backend("dtensor").from_pretrained(model, lora=lora) as policy,
        ):
            gpu.reset()
            policy.train(keelrl.BatchedDataDict.from_sequences([[5] * 3000]), loss)
            return gpu.ledger.peak

    assert peak(architecture) < 3 * peak("llama")
