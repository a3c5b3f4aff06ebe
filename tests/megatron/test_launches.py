"""How often the host launches an operator on the simulated GPU, or waits for it."""

import pytest
import torch

import keelrl
from keelrl.testing.batches import branching_batch
from keelrl_simulate import simulated_gpu
from tests.megatron.parity import likelihood

pytestmark = pytest.mark.slow

LORA = {"lora": {"rank": 4}}
GROUPED = {"moe_intermediate_size": 16}  # Rows of a multiple of 16 bytes.
PROMPTS = keelrl.BatchedDataDict.from_sequences([[5, 6, 7], [5, 6, 7], [8, 3]])


def start(model, graphs=False, **keys):
    generation = {"cuda_graphs": graphs, "stop_token_ids": []}
    return keelrl.load_backend("megatron").from_pretrained(model, generation=generation, **keys)


def operators_for_a_token(model, **keys):
    with simulated_gpu() as gpu, start(model, **keys) as policy:
        counts = []
        for tokens in (2, 2, 10):  # The first also tries the attention kernel.
            policy.finish_generation()
            gpu.reset()
            policy.generate(PROMPTS, max_new_tokens=tokens)
            counts.append(gpu.operators.total())
    return (counts[2] - counts[1]) / 8


@pytest.mark.parametrize("keys", [{}, LORA], ids=["all weights", "lora"])
def test_a_decoded_token_takes_few_operators(tiny, keys):
    one, two = (operators_for_a_token(tiny("qwen3", num_hidden_layers=layers), **keys) for layers in (1, 2))
    assert one + 27 * (two - one) <= 28 * 30  # Qwen3-0.6B has 28 layers.


@pytest.mark.parametrize(
    ("architecture", "sizes", "keys"),
    [
        ("qwen3", {}, {}),
        ("qwen3", {}, {"lora": {"dropout": 0.1}, "megatron": {"recompute": "layers"}}),
        ("qwen3_moe", GROUPED, {}),
    ],
)
def test_training_reads_nothing_back_between_micro_batches(tiny, architecture, sizes, keys):
    reads = []

    def loss(*arguments):
        reads.append(gpu.reads)
        return likelihood(*arguments)

    with simulated_gpu() as gpu, start(tiny(architecture, **sizes), max_tokens_per_micro_batch=64, **keys) as policy:
        policy.train(branching_batch(100, prefix=30), loss)
    assert len(reads) > 2
    assert len(set(reads)) == 1


@pytest.mark.parametrize(
    ("architecture", "sizes", "keys", "captured"),
    [("qwen3", {}, LORA, True), ("qwen3_moe", GROUPED, {}, True), ("qwen3_moe", GROUPED, LORA, False)],
)
def test_graphs_give_the_eager_tokens_after_a_step_and_an_offload(tiny, architecture, sizes, keys, captured, caplog):
    def sampled():
        return policy.generate({**PROMPTS, "seeds": torch.arange(3)}, max_new_tokens=8)

    model, results = tiny(architecture, **sizes), []
    for graphs in (False, True):
        with simulated_gpu() as gpu, start(model, graphs, optimizer={"lr": 0.02}, **keys) as policy:
            gpu.reset()
            before = sampled()
            policy.train(branching_batch(100), likelihood)
            trained = sampled()
            policy.offload_after_refit()
            results.append([before, trained, sampled()])
        assert (gpu.operators["graph"] > 0) == (graphs and captured)
    assert "CUDA graph" not in caplog.text
    assert not torch.equal(before["logprobs"], trained["logprobs"])
    for eager, replayed in zip(*results, strict=True):
        assert torch.equal(eager["output_ids"], replayed["output_ids"])
        torch.testing.assert_close(eager["logprobs"], replayed["logprobs"], atol=0.02, rtol=0)
