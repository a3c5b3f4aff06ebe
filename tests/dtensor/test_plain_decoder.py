"""Sampling from models that cannot run on packs."""

import numpy as np
import pytest
import torch

import keelrl
from keelrl import BatchedDataDict, ConfigError
from keelrl.testing.oracle import Oracle
from keelrl_dtensor.model import hybrids
from tests.dtensor.rope_checks import STRETCHING
from tests.integration.refit_support import TRAINING, as_batch, check_goes_on_after_a_step, logprob_error

MODELS = {"bloom": {}, "mamba": {}, "nemotron_h": {"n_groups": 2, "chunk_size": 8}, "gptj": {"rotary_dim": 4}}


def start(folder, **keys):
    return keelrl.load_backend("dtensor").from_pretrained(folder, **TRAINING | keys)


def record_passes(policy):
    shapes = []
    embedding = policy.workers.worker.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    return shapes


def prompts(lengths):
    random = np.random.default_rng(0)
    return BatchedDataDict.from_sequences(random.integers(3, 101, length) for length in lengths)


@pytest.mark.parametrize("architecture", MODELS)
def test_prompts_of_any_lengths_share_a_pass_and_the_models_own_cache(architecture, tiny, monkeypatch):
    monkeypatch.setattr(hybrids, "adapt", lambda _model: False)  # As a hybrid that has no adapter runs.
    with start(tiny(architecture, **MODELS[architecture]), max_tokens_per_micro_batch=64) as policy:
        passes = record_passes(policy)
        output = policy.generate(prompts(range(1, 17)).repeat_interleave(2), max_new_tokens=6, stop_token_ids=())
        assert passes == [(4, 16)] * 4 + [(32, 1)] * 5
        ragged = policy.generate(prompts(range(1, 9)), max_new_tokens=9, stop_token_ids=list(range(20)))
    assert len(ragged["generation_lengths"].unique()) > 2
    for each in (output, ragged):
        assert logprob_error(each, Oracle(policy.config).logprobs(as_batch(each))) < 1e-4


@pytest.mark.parametrize("kind", STRETCHING)
def test_a_rope_that_changes_with_the_length_has_a_cache_while_it_does_not(kind, tiny):
    lengths = [3, 13, 13] if kind == "dynamic" else [3, 13, 20]
    with start(tiny("llama", **STRETCHING[kind]), max_total_sequence_length=64) as policy:
        passes = record_passes(policy)
        output = policy.generate(prompts(lengths), max_new_tokens=8, stop_token_ids=())
    assert sum(width > 1 for _, width in passes) == (1 + 4 * 2 if kind == "dynamic" else 2 + 2)
    for ids, logprobs, length in zip(output["output_ids"], output["logprobs"], lengths, strict=True):
        oracle = Oracle(policy.config)  # Dynamic RoPE remembers the longest row that it has seen.
        expected = [oracle.distributions(ids[:end])[-1, ids[end]].item() for end in range(length, length + 8)]
        torch.testing.assert_close(logprobs[length : length + 8], torch.tensor(expected), atol=1e-4, rtol=0)


def test_a_batch_is_as_large_as_the_budget_allows(tiny):
    token_bytes = 2 * 2 * 32 * 4  # Layers, keys and values, the hidden size, float32.
    with start(tiny("bloom"), generation={"kv_cache_bytes": 30 * token_bytes, "max_new_tokens": 3}) as policy:
        passes = record_passes(policy)
        policy.generate(prompts([8] * 5), stop_token_ids=())
        assert passes == [(3, 8), (3, 1), (3, 1), (2, 8), (2, 1), (2, 1)]
        with pytest.raises(ConfigError, match="kv_cache_bytes"):
            policy.generate(prompts([29]))


def test_a_long_prompt_does_not_pad_many_short_ones(tiny):
    with start(tiny("bloom")) as policy:
        passes = record_passes(policy)
        policy.generate(prompts([5] * 15 + [300]), max_new_tokens=1)
    assert passes == [(1, 300), (15, 5)]


def test_a_submitted_request_streams_and_takes_new_weights(tiny):
    with start(tiny("bloom")) as policy:
        check_goes_on_after_a_step(policy, Oracle(policy.config))
