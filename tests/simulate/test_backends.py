"""The backends on the simulated GPU, against plain transformers on the CPU."""

import pytest
import torch

import keelrl
from keelrl import device
from keelrl.testing import PolicyConformance, check_policy
from keelrl.testing.batches import MixedLoss, branching_batch
from keelrl.testing.oracle import Oracle
from keelrl.toolkit.attention import varlen
from keelrl_dtensor.weights.optimizer import Optimizer
from keelrl_simulate import DeviceError, simulated_gpu
from tests.integration.refit_support import TRAINING, check_follows_training
from tests.ranks import pytest_on_ranks


@pytest.fixture
def gpu(caplog):
    with simulated_gpu() as state:
        yield state
    # The probe takes any exception for a model that cannot be packed, so a device fault could hide there.
    assert not [record.message for record in caplog.get_records("call") if "falls back" in record.message]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("backend", ["dtensor", pytest.param("megatron", marks=pytest.mark.slow)])
def test_a_backend_conforms(gpu, tiny, tmp_path, backend, precision):
    model = tiny("qwen3", tie_word_embeddings=precision == "bfloat16")
    check_policy(keelrl.load_backend(backend), model, tmp_path, precision=precision)
    assert (gpu.operators["_varlen_attn_backward"] > 0) == (precision == "bfloat16")
    assert gpu.operators["_fused_adamw_"] > 0


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("backend", "architecture"),
    [
        *(("dtensor", name) for name in ("mistral", "gemma2", "gpt_oss", "qwen3_moe", "deepseek_v3", "qwen3_next")),
        ("megatron", "qwen3_moe"),
    ],
)
def test_other_kinds_of_layer_conform(gpu, tiny, tmp_path, backend, architecture):
    PolicyConformance(keelrl.load_backend(backend), tiny(architecture), tmp_path).check_numbers()
    with keelrl.load_backend(backend).from_pretrained(tiny(architecture)) as policy:
        assert 0 < policy.train(branching_batch(101), MixedLoss())["grad_norm"] < torch.inf


@pytest.mark.parametrize("backend", ["dtensor", pytest.param("megatron", marks=pytest.mark.slow)])
def test_offloading_empties_the_device(gpu, tiny, backend):
    with keelrl.load_backend(backend).from_pretrained(tiny("qwen3", hidden_size=256)) as policy:
        policy.train(branching_batch(101), MixedLoss())
        before, held = policy.get_logprobs(branching_batch(101))["logprobs"], gpu.ledger.allocated
        policy.offload_after_refit()
        assert gpu.ledger.allocated < held / 20
        assert torch.equal(policy.get_logprobs(branching_batch(101))["logprobs"], before)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["ipc", "collective"])
def test_a_refit_brings_each_steps_weights(gpu, tiny, transport):
    keys = {"precision": "float32", "generation": {"backend": "hf", "refit_transport": transport}, **TRAINING}
    with keelrl.load_backend("dtensor").from_pretrained(tiny("llama"), **keys) as policy:
        check_follows_training(policy, Oracle(policy.config))


@pytest.mark.acceptance
def test_layouts_on_two_ranks(monkeypatch):
    monkeypatch.setenv("KEELRL_DEVICE", "simulated")
    pytest_on_ranks(2, "tests/simulate/on_ranks.py")


def host_tensor_in_the_loss(monkeypatch):
    return lambda logprobs, *_: ((logprobs * torch.ones(logprobs.shape[1])).mean(), {})


def numpy_in_the_loss(monkeypatch):
    return lambda logprobs, *_: (logprobs.mean(), {"mean": logprobs.detach().numpy().mean()})


def moments_not_brought_back(monkeypatch):
    monkeypatch.setattr(Optimizer, "place", lambda self, _, place=Optimizer.place: place(self, False))
    return MixedLoss()


def index_left_on_the_host(monkeypatch):
    monkeypatch.setattr(varlen, "copy_rows", lambda rows, index, copy=varlen.copy_rows: copy(rows, index.cpu()))
    return MixedLoss()


@pytest.mark.parametrize(
    "plant", [host_tensor_in_the_loss, numpy_in_the_loss, moments_not_brought_back, index_left_on_the_host]
)
def test_a_planted_fault_that_the_cpu_lets_through_is_caught(tiny, monkeypatch, plant):
    def two_steps():
        with keelrl.load_backend("dtensor").from_pretrained(tiny("qwen3")) as policy, monkeypatch.context() as patch:
            loss = plant(patch)
            policy.train(branching_batch(101), loss)
            policy.offload_after_refit()
            policy.train(branching_batch(101), loss)

    monkeypatch.setenv("KEELRL_DEVICE", "cpu")
    two_steps()
    with simulated_gpu(), pytest.raises(DeviceError):
        two_steps()
    assert not device.has_accelerator()
