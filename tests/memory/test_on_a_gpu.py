"""What crosses to the device and what stays there, on the simulated GPU."""

import pytest
import torch

import keelrl
from keelrl.testing import tiny_model
from keelrl.testing.batches import MixedLoss, branching_batch
from keelrl.toolkit.attention import TreeAttention
from keelrl_simulate import simulated_gpu

DATA = branching_batch(101)
WIDE = {"hidden_size": 128, "intermediate_size": 512}


def start(model, backend="dtensor", **keys):
    return keelrl.load_backend(backend).from_pretrained(model, optimizer={"lr": 1e-2, "eps": 1e-3}, **keys)


def parameters(policy):
    return policy.memory_plan.sizes.parameters


def two_steps(policy):
    norms = [policy.train(DATA, MixedLoss())["grad_norm"] for _ in range(2)]
    policy.offload_after_refit()
    scored = [score(DATA)["logprobs"] for score in (policy.get_reference_policy_logprobs, policy.get_logprobs)]
    return norms, scored, policy.generate(DATA, greedy=True, max_new_tokens=2)["logprobs"]


@pytest.mark.parametrize("lora", [None, {}])
def test_offloading_on_one_gpu_changes_no_float32_result_and_resumes(lora, tiny, tmp_path):
    model, paths = tiny("qwen3", tie_word_embeddings=True), {"weights_path": tmp_path, "optimizer_path": tmp_path}
    with start(model, lora=lora) as policy:
        expected = two_steps(policy)
    keys = {"lora": lora, "precision": "float32", "dtensor": {"cpu_offload": True}, "max_tokens_per_micro_batch": 40}
    with simulated_gpu():
        with start(model, **keys) as policy:
            torch.testing.assert_close(two_steps(policy), expected, atol=1e-4, rtol=1e-5)
            policy.save_checkpoint(**paths)
            policy.train(DATA, MixedLoss())
            further = policy.get_logprobs(DATA)["logprobs"]
        with start(model, **keys, **paths) as policy:
            policy.train(DATA, MixedLoss())
            assert torch.equal(policy.get_logprobs(DATA)["logprobs"], further)


@pytest.mark.parametrize(
    ("keys", "held"), [({}, 12), ({"dtensor": {"cpu_offload": True}}, 2), ({"lora": {"rank": 1}}, 2)]
)
def test_bytes_on_the_device_for_each_parameter(keys, held, tiny):
    with simulated_gpu() as gpu:
        before = gpu.ledger.allocated
        with start(tiny("llama", **WIDE), **keys) as policy:
            policy.train(DATA, MixedLoss())
            assert (gpu.ledger.allocated - before) / parameters(policy) == pytest.approx(held, abs=0.3)


@pytest.mark.parametrize("backend", ["dtensor", "megatron"])
@pytest.mark.parametrize(("memory", "crossings"), [(1 << 30, 1), (12 << 20, 3)])
def test_the_reference_crosses_once_in_the_compute_type_or_stays(backend, memory, crossings, tiny):
    with simulated_gpu() as gpu, start(tiny("llama", **WIDE), backend, max_memory_bytes=memory) as policy:
        row = DATA.slice(0, 1)
        untrained = policy.get_logprobs(row)["logprobs"]
        policy.train(row, MixedLoss())
        trained = policy.get_logprobs(row)["logprobs"]
        gpu.reset()
        for _ in range(3):
            assert torch.equal(policy.get_reference_policy_logprobs(row)["logprobs"], untrained)
        assert gpu.bytes_uploaded / (2 * parameters(policy)) == pytest.approx(crossings, rel=0.06)
        assert gpu.bytes_read < 0.01 * parameters(policy)
        assert torch.equal(policy.get_logprobs(row)["logprobs"], trained)


def test_the_moments_leave_the_device_while_a_large_policy_samples(tiny):
    with simulated_gpu() as gpu:
        before = gpu.ledger.allocated
        with start(tiny("llama", **WIDE), max_memory_bytes=32 << 20, init_reference_model=False) as policy:
            policy.train(DATA, MixedLoss())
            gpu.reset()
            policy.generate(DATA.slice(0, 1), max_new_tokens=2)
            assert gpu.bytes_read >= 8 * parameters(policy)
            assert gpu.ledger.allocated - before < 8 * parameters(policy)


def test_the_probe_is_not_misled_by_rounding_in_bfloat16(tiny, tmp_path, monkeypatch):
    """Large biases make rounded eager attention differ. A fault of 1% is far less, and must still be found."""
    from safetensors.torch import load_file, save_file

    file = tiny_model("qwen2", tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            tensor.view(-1, 16)[:, [7, 15]] = 50
    save_file(tensors, file)

    def obstacle(model):
        with start(model, lora={}, precision="bfloat16") as policy:
            return policy.workers.worker.route.obstacle

    assert obstacle(tmp_path) is None
    attend = TreeAttention.__call__
    monkeypatch.setattr(TreeAttention, "__call__", lambda *arguments: attend(*arguments) * 1.01)
    assert obstacle(tiny("qwen2")) == "packed rows gave other numbers than plain ones"
