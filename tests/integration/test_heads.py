import pytest
import torch

import keelrl
from keelrl_simulate import simulated_gpu
from tests.integration.head_checks import batch, check_topk, check_values
from tests.ranks import pytest_on_ranks

BACKENDS = ["dtensor", "megatron"]


def likelihood(numbers, data, rows, tokens):
    return -numbers.sum() / tokens, {}


@pytest.mark.parametrize("name", BACKENDS)
def test_the_likeliest_tokens_and_given_ones(name, tiny, tmp_path):
    check_topk(keelrl.load_backend(name), tiny("llama"), tmp_path)


@pytest.mark.parametrize(
    ("name", "architecture", "tied"),
    [*((name, "llama", tied) for name in BACKENDS for tied in (True, False)), ("dtensor", "gemma2", True)],
)
def test_a_value_head(name, architecture, tied, tiny, tmp_path):
    check_values(keelrl.load_backend(name), tiny(architecture, tie_word_embeddings=tied), tmp_path)


@pytest.mark.slow
def test_heads_and_algorithms_on_two_ranks():
    pytest_on_ranks(2, "tests/integration/heads_on_ranks.py")


def test_a_call_for_the_other_head_is_refused(tiny):
    backend, (data, _) = keelrl.load_backend("dtensor"), batch()
    with backend.from_pretrained(tiny("llama"), head="value") as critic:
        for call in (critic.get_logprobs, critic.generate, lambda _: critic.submit([5, 6])):
            with pytest.raises(keelrl.ConfigError, match="needs a model with head: logprobs"):
                call(data)
    with backend.from_pretrained(tiny("llama")) as policy, pytest.raises(keelrl.ConfigError, match="head: value"):
        policy.get_values(data)


def test_a_trainable_model_is_part_of_the_policys_checkpoint(tiny, tmp_path):
    data, _ = batch()

    def run(steps, **paths):
        with keelrl.load_backend("dtensor").from_pretrained(tiny("llama"), **paths) as policy:
            policy.named_models.add("critic", tiny("qwen3"), trainable=True, head="value", optimizer={"lr": 0.01})
            with policy.named_models.using("critic") as critic:
                for _ in range(steps):
                    critic.train(data, likelihood)
                values = critic.get_values(data)["values"]
            policy.save_checkpoint(tmp_path / "saved", tmp_path / "saved", background=True).result()
            return values

    whole = run(3)
    assert not torch.equal(run(2), whole)
    assert torch.equal(run(1, weights_path=tmp_path / "saved", optimizer_path=tmp_path / "saved"), whole)


def test_models_take_turns_on_the_device(tiny):
    data, _ = batch()
    with simulated_gpu() as gpu, keelrl.load_backend("dtensor").from_pretrained(tiny("llama")) as policy:
        policy.train(data, likelihood)
        weights = policy.memory_plan.footprint.weights
        policy.named_models.add("teacher", tiny("llama"))
        with policy.named_models.using("teacher") as teacher:
            assert gpu.ledger.allocated < weights / 4
            teacher.get_topk_logprobs(data, 2)
            assert weights / 4 < gpu.ledger.allocated < 1.5 * weights
        assert gpu.ledger.allocated < weights / 4
        policy.train(data, likelihood)
