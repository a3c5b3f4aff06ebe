from unittest.mock import Mock

import pytest
import torch

import keelrl
from keelrl.testing import PolicyConformance, check_policy
from keelrl.testing.oracle import Oracle
from keelrl.toolkit.memory import Load
from keelrl_dtensor.model import cpu_scans
from keelrl_simulate import simulated_gpu
from tests.dtensor.hybrids import HYBRIDS, LINEAR, RELATIVES

ACCEPTANCE = pytest.mark.acceptance


@pytest.fixture
def backend():
    return keelrl.load_backend("dtensor")


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=() if name in ("qwen3_5_text", "nemotron_h") else ACCEPTANCE) for name in HYBRIDS],
)
def test_a_hybrid_conforms_on_the_fast_path(backend, architecture, tiny, tmp_path, caplog):
    check_policy(backend, tiny(architecture, **HYBRIDS[architecture]), tmp_path)
    assert "falls back" not in caplog.text


@pytest.mark.parametrize("architecture", HYBRIDS | RELATIVES)
@pytest.mark.parametrize(("limit", "passes"), [pytest.param(200, [78], marks=ACCEPTANCE), (62, [30, 24, 24])])
def test_a_prefix_is_forwarded_once_and_gets_its_gradient(backend, architecture, limit, passes, tiny):
    rows = [[*range(3, 33), *[middle] * 18, *[last] * 4] for middle in (40, 41) for last in (50, 51)]
    data = keelrl.BatchedDataDict.from_sequences(rows)
    data["token_mask"], data["sample_mask"] = (torch.arange(52) > 30).expand(4, -1), torch.ones(4)

    def loss(logprobs, rows, *_):
        return (logprobs * rows["token_mask"]).mean(1).sum(), {}

    keys = {"max_tokens_per_micro_batch": limit, "dtensor": {"activation_checkpointing": limit < 100}}
    with backend.from_pretrained(tiny(architecture, **(HYBRIDS | RELATIVES)[architecture]), **keys) as policy:
        embedded = []
        embedding = policy.workers.worker.model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, inputs, __: embedded.append(inputs[0].numel()))
        result = policy.train(data, loss)
        expected = Oracle(policy.config).step(data, loss)
    assert embedded == passes
    assert result["forwarded_tokens"] == 30 + 2 * 18 + 4 * 3
    assert (float(result["loss"]), float(result["grad_norm"])) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", pytest.param("nemotron_h", marks=ACCEPTANCE)])
def test_bfloat16(backend, architecture, tiny, tmp_path, caplog):
    dense = {"layers_block_type": ["linear_attention", "full_attention"]} if architecture == "nemotron_h" else {}
    model = tiny(architecture, **HYBRIDS[architecture] | dense)
    PolicyConformance(backend, model, tmp_path, precision="bfloat16").check_numbers()
    assert "falls back" not in caplog.text


@pytest.mark.parametrize("architecture", ["qwen3_5_text", pytest.param("nemotron_h", marks=ACCEPTANCE)])
def test_the_simulated_gpu(backend, architecture, tiny, tmp_path, caplog):
    model = tiny(architecture, **HYBRIDS[architecture])
    with simulated_gpu():
        PolicyConformance(backend, model, tmp_path).check_numbers()
    assert "falls back" not in caplog.text


@pytest.mark.parametrize("tuning", ["0", "1"])
@pytest.mark.parametrize(
    ("architecture", "scans"),
    [
        ("qwen3_5_text", ["convolve", "delta_rule", "delta_rule_step"]),
        ("nemotron_h", ["convolve", "state_space_step"]),
        ("lfm2", ["convolve"]),
    ],
)
def test_the_switch_turns_the_cpus_scans_off(backend, architecture, scans, tuning, tiny, monkeypatch, caplog):
    monkeypatch.setenv("KEELRL_CPU_TUNING", tuning)
    for name in scans:
        monkeypatch.setattr(cpu_scans, name, Mock(wraps=getattr(cpu_scans, name)))
    prompts = keelrl.BatchedDataDict.from_sequences([[*range(3, 23), last] for last in (50, 51)])
    with backend.from_pretrained(tiny(architecture, **HYBRIDS[architecture])) as policy:
        output = policy.generate(prompts, max_new_tokens=3, stop_token_ids=())
        expected = Oracle(policy.config).logprobs(keelrl.BatchedDataDict.from_sequences(output["output_ids"].tolist()))
    assert {getattr(cpu_scans, name).called for name in scans} == {tuning == "1"}
    assert "falls back" not in caplog.text
    torch.testing.assert_close(output["logprobs"][:, 21:], expected[:, 21:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("nemotron_h", {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 128}),
    ],
)
def test_the_memory_plan_covers_a_step(backend, architecture, sizes, tiny):
    dense = {"layers_block_type": LINEAR["layer_types"]} if architecture == "nemotron_h" else {}
    model = tiny(architecture, **HYBRIDS[architecture] | sizes | dense | {"hidden_size": 256})
    data = keelrl.BatchedDataDict.from_sequences([[first] * 256 for first in range(3, 11)])
    with simulated_gpu(shapes_only=True) as gpu, backend.from_pretrained(model) as policy:
        policy.train(data, lambda logprobs, *_: (logprobs.sum(), {}))
        planned = policy.memory_plan.step_bytes + policy.memory_plan.pass_bytes(Load(8 * 256), recompute=False)
    assert gpu.ledger.peak <= planned <= 3 * gpu.ledger.peak


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_sampling_shares_prompts_and_keeps_states_between_turns(backend, architecture, tiny):
    prompts = keelrl.BatchedDataDict.from_sequences([[*range(3, 43), *[last] * 20] for last in (50, 50, 51, 51)])
    with backend.from_pretrained(tiny(architecture, **HYBRIDS[architecture]), precision="float32") as policy:
        embedded = []
        embedding = policy.workers.worker.model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, inputs, __: embedded.append(inputs[0].numel()))
        first = policy.generate(prompts, max_new_tokens=3, stop_token_ids=())
        row = [*first["output_ids"][2].tolist(), 7, 8]
        second = policy.submit(row, max_new_tokens=2, stop_token_ids=()).result(60)
        oracle = Oracle(policy.config)
    assert embedded == [40 + 2 * 20, 4, 4, 1 + 2, 1]
    expected = oracle.logprobs(
        keelrl.BatchedDataDict.from_sequences([*first["output_ids"].tolist(), row + second.token_ids])
    )
    torch.testing.assert_close(first["logprobs"][:, 60:], expected[:4, 60:63], atol=1e-4, rtol=0)
    assert second.logprobs == pytest.approx(expected[4, 65:].tolist(), abs=1e-4)
