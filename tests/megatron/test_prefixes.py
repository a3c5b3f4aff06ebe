"""A prefix that spans micro-batches, at one rank. `parity.assert_matches` has one at every layout."""

import weakref

import peft
import pytest
import torch

import keelrl
from keelrl_megatron.backend.prefixes import DetachedPrefixKeys
from tests.megatron.parity import (
    assert_same_weights,
    expected_logprobs,
    expected_step,
    likelihood,
    prompted_rows,
    write_model,
)

pytestmark = pytest.mark.slow

KEYS = {"optimizer": {"name": "sgd", "lr": 1.0}, "max_tokens_per_micro_batch": 20}
ONCE, IN_EACH = 2 * 13 + 8 * 5, 8 * 18


def start(folder, **keys):
    return keelrl.load_backend("megatron").from_pretrained(folder, **KEYS, **keys)


def watch_embedding(policy, look):
    """Return a list that gets `look(tokens)` for each pass."""
    seen = []
    ((model,),) = policy.workers.call("modules")
    model.embedding.word_embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(look(inputs[0])))
    return seen


@pytest.mark.parametrize("recompute", ["none", "attention", "layers"])
def test_a_prefix_runs_once_and_gets_every_row_s_gradient(recompute, tmp_path):
    model, data = write_model(tmp_path / "model", "qwen3"), prompted_rows()
    with start(tmp_path / "model", megatron={"recompute": recompute}) as policy:
        embedded = watch_embedding(policy, torch.numel)
        assert policy.train(data, likelihood)["forwarded_tokens"] == sum(embedded) == ONCE
        expected_step(model, torch.optim.SGD(model.parameters(), lr=1.0), data)
        assert_same_weights(policy, model, tmp_path / "trained")

        embedded.clear()
        found = policy.get_logprobs(data, scored_only=True)["logprobs"]
    assert sum(embedded) == ONCE
    expected = expected_logprobs(model, data["input_ids"], data["input_lengths"]).detach()
    torch.testing.assert_close(found, expected * data["token_mask"], atol=2e-5, rtol=0)


@pytest.mark.parametrize("targets", [["k_proj", "v_proj"], ["up_proj"]])
def test_adapters_get_a_prefix_s_gradient(targets, tmp_path):
    model, data = write_model(tmp_path / "model", "llama"), prompted_rows()
    with start(tmp_path / "model", lora={"rank": 3, "target_modules": targets}) as policy:
        policy.save_adapter(tmp_path / "start")
        model = peft.PeftModel.from_pretrained(model, tmp_path / "start", is_trainable=True).eval()
        for _ in range(2):  # A has no gradient while B is zero.
            assert policy.train(data, likelihood)["forwarded_tokens"] == ONCE
            expected_step(model, torch.optim.SGD(model.parameters(), lr=1.0), data)
        assert_same_weights(policy, model.merge_and_unload(), tmp_path / "trained")


def test_the_load_balancing_loss_keeps_micro_batches_whole(tmp_path):
    write_model(tmp_path, "qwen3_moe")
    with start(tmp_path, megatron={"moe_aux_loss_coeff": 0.1}) as policy:
        assert policy.train(prompted_rows(), likelihood)["forwarded_tokens"] == IN_EACH


@pytest.mark.parametrize("recompute", ["none", "layers"])
def test_one_prefix_s_keys_are_freed_before_the_next_runs(recompute, tmp_path, monkeypatch):
    alive = weakref.WeakSet()

    class Counted(DetachedPrefixKeys):
        def __init__(self, prefix):
            super().__init__(prefix)
            alive.add(self)

    monkeypatch.setattr("keelrl_megatron.backend.pipeline.DetachedPrefixKeys", Counted)
    write_model(tmp_path, "llama")
    with start(tmp_path, megatron={"recompute": recompute}) as policy:
        counts = watch_embedding(policy, lambda _: len(alive))
        policy.train(prompted_rows(), likelihood)
        assert (counts, len(alive)) == ([1] * 10, 0)
