"""The driver, on the dtensor backend. What all backends must do is in the conformance suite."""

import gc
import json
import shutil
import weakref
from contextlib import contextmanager

import attrs
import pytest
import torch

import keelrl
from keelrl import BatchedDataDict, ConfigError, DataError, KeelError
from keelrl.testing.batches import branching_batch
from keelrl.testing.oracle import Oracle
from keelrl.toolkit.checkpoint.source import PluginState
from keelrl.toolkit.worker.transforms import ModelTransform

ROWS = {"input_ids": torch.tensor([[5, 6, 7], [8, 9, 999]]), "input_lengths": torch.tensor([3, 2])}


@pytest.fixture
def build(tiny):
    return lambda **keys: keelrl.load_backend("dtensor").from_pretrained(tiny("llama"), **keys)


def likelihood(logprobs, data, rows, tokens):
    return -(logprobs * data["token_mask"]).sum() / tokens, {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_lengths": [3, 3]}, "Row 1 has token id 999 at position 2, outside the vocabulary of 101"),
        ({"input_lengths": [4, 2]}, r"input_lengths\[0\] is 4, but input_ids has 3 positions"),
        ({"input_lengths": [3]}, "Columns disagree on the number of rows"),
        ({"input_ids": ROWS["input_ids"].float()}, "input_ids must be whole numbers"),
        ({"input_ids": [[1, 2], [3]]}, "input_ids is not a tensor or a rectangular list"),
        ({"input_ids": torch.ones(2, 9).long(), "input_lengths": [2, 9]}, "Row 1 has 9 tokens, over .* of 8"),
        ({"sample_mask": [1.0, float("nan")]}, "sample_mask has a value that is negative or not finite"),
    ],
)
def test_a_bad_batch_is_named(build, change, message):
    with pytest.raises(DataError, match=message):
        build(max_total_sequence_length=8).train(ROWS | change, likelihood)


@pytest.mark.parametrize(
    ("keys", "call", "message"),
    [
        ({}, lambda policy: policy.train(ROWS, lambda logprobs, *_: logprobs.sum()), r"must return \(loss, dict"),
        ({}, lambda policy: policy.train(ROWS, lambda logprobs, *_: (logprobs, {})), "tensor of one value"),
        ({}, lambda policy: policy.train(ROWS, likelihood, gbs=0), "gbs must be above 0"),
        ({}, lambda policy: policy.train(ROWS, likelihood, mbs=4 / 2), "mbs: must be a whole number"),
        ({}, lambda policy: policy.train(ROWS, None), "loss_fn must be a function"),
        ({}, lambda policy: policy.export_hf("unused", dtype="bfloat16"), "dtype must be a torch type"),
        ({}, lambda policy: policy.save_checkpoint("unused", tokenizer_path=__file__), "is a file, not a folder"),
        ({}, lambda policy: policy.calibrate_kv_scales(ROWS, margin=0), "margin must be above 0"),
        (
            {},
            lambda policy: policy.train(ROWS | {"unit_id": [7, 7]}, likelihood, gbs=1),
            "unit_id 7 fall into different",
        ),
        ({}, lambda policy: policy.generate(ROWS | {"input_lengths": [3, 0]}), "Row 1 is empty"),
        ({}, lambda policy: policy.generate(ROWS, temprature=1), "Did you mean 'temperature'"),
        ({}, lambda policy: policy.generate(ROWS, stop_token_ids=[101]), "outside the vocabulary"),
        ({}, lambda policy: policy.shutdown() and policy.get_logprobs(ROWS), "has been shut down"),
        ({"init_optimizer": False}, lambda policy: policy.train(ROWS, likelihood), "init_optimizer=False"),
        ({"init_reference_model": False}, lambda policy: policy.get_reference_policy_logprobs(ROWS), "no reference"),
    ],
)
def test_a_bad_call_is_named(build, keys, call, message):
    with pytest.raises(KeelError, match=message):
        call(build(**keys))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scheduler": "cosine"}, "scheduler.total_steps"),
        ({"hf_config_overrides": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
        ({"hf_config_overrides": {"intermediate_size": 8}}, "no weights of the right shape for model.layers.0.mlp"),
        ({"generation": {"backend": "sglang"}}, "Unknown generator 'sglang'"),
        ({"parallel": {"tensor": 2}}, "tensor 2 does not divide the cluster's 1 rank"),
        ({"optimizer_path": "somewhere"}, "optimizer_path needs the weights_path"),
    ],
)
def test_a_bad_set_up_is_named(build, keys, message):
    with pytest.raises(KeelError, match=message):
        build(**keys)


def test_a_missing_model_is_named(tmp_path):
    for path, message in ((tmp_path / "absent", "no file or folder"), (tmp_path, "has no config.json")):
        with pytest.raises(keelrl.ModelError, match=message):
            keelrl.load_backend("dtensor").from_pretrained(path)


def test_a_model_without_a_tokenizer_works_until_one_is_needed(tiny, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(tiny("llama") / name)
    policy = keelrl.load_backend("dtensor").from_pretrained(tmp_path)
    assert policy.generate(ROWS, min_new_tokens=2, max_new_tokens=2)["generation_lengths"].tolist() == [2, 2]
    with pytest.raises(ConfigError, match="stop_strings needs a tokenizer"):
        policy.generate(ROWS, stop_strings=["."])


def test_no_rows_give_no_rows(build):
    policy, nothing = build(), BatchedDataDict(ROWS).slice(0, 0)
    assert policy.get_logprobs(nothing)["logprobs"].shape == (0, 3)
    assert policy.generate(nothing)["generation_lengths"].tolist() == []


def test_lengths_and_not_ids_decide_what_counts(build):
    padded_with_eos = {"input_ids": [[9, 5, 6, 2, 2, 2]], "input_lengths": [4]}
    result = build().train(padded_with_eos, lambda _, data, rows, tokens: (tokens, {"mask": data["token_mask"]}))
    assert result["all_mb_metrics"]["mask"][0].tolist() == [[0, 1, 1, 1, 0, 0]]
    assert result["loss"].tolist() == [3]


def test_rows_that_add_nothing_are_skipped_and_still_counted(build):
    def weighted(logprobs, data, rows, tokens):
        return (data["advantages"][:, None] * logprobs * data["token_mask"]).sum() / tokens, {}

    data = branching_batch(101)
    data["advantages"][::2] = 0
    in_full = build().train(data, weighted)
    weighted.active_rows = lambda rows: rows["advantages"] != 0
    skipping = build().train(data, weighted)
    assert skipping["forwarded_tokens"] < in_full["forwarded_tokens"]
    assert (skipping["loss"].item(), skipping["grad_norm"]) == pytest.approx(
        (in_full["loss"].item(), in_full["grad_norm"])
    )
    data["advantages"][:] = 0
    assert build().train(data, weighted)["grad_norm"] == 0


def test_a_loss_that_raises_leaves_no_gradient_behind(build):
    calls = []

    def fails_once(*arguments):
        calls.append(None)
        return 1 / 0 if len(calls) == 2 else likelihood(*arguments)

    policy = build(train_micro_batch_size=1)
    with pytest.raises(ZeroDivisionError):
        policy.train(ROWS, fails_once)
    assert policy.train(ROWS, fails_once)["grad_norm"] == pytest.approx(build().train(ROWS, likelihood)["grad_norm"])


def test_the_schedule_follows_real_steps_and_survives_a_resume(build, tmp_path):
    keys = {"optimizer": {"lr": 1e-3}, "scheduler": {"name": "linear", "total_steps": 4}}
    policy = build(**keys)
    assert policy.train(ROWS, lambda logprobs, *_: (logprobs.sum() * torch.nan, {}))["skipped_steps"] == 1
    assert [policy.train(ROWS, likelihood)["lr"] for _ in range(2)] == pytest.approx([1e-3, 7.5e-4])
    first = policy.generate(ROWS, max_new_tokens=9)["output_ids"]
    policy.save_checkpoint(tmp_path / "weights", tmp_path / "optimizer", tmp_path / "tokenizer")
    resumed = build(**keys, weights_path=tmp_path / "weights", optimizer_path=tmp_path / "optimizer")
    second, again = (each.generate(ROWS, max_new_tokens=9)["output_ids"] for each in (policy, resumed))
    assert torch.equal(second, again)
    assert not torch.equal(first, second)
    assert resumed.train(ROWS, likelihood)["lr"] == pytest.approx(5e-4)
    assert (tmp_path / "tokenizer" / "tokenizer.json").is_file()


def test_generation_ends_at_the_length_limit(build):
    output = build(max_total_sequence_length=3).generate(ROWS, stop_token_ids=[])
    assert (output["generation_lengths"].tolist(), output["truncated"].tolist()) == ([0, 1], [True, True])


@pytest.mark.parametrize("architecture", ["llama", "mistral", "mamba"])
def test_long_responses_that_end_at_different_times_keep_their_logprobs(architecture, tiny):
    policy = keelrl.load_backend("dtensor").from_pretrained(tiny(architecture), max_tokens_per_micro_batch=16)
    prompts = BatchedDataDict.from_sequences([[5, 6, 7]] * 9 + [[5, 6], [8] * 20, [9], [5, 6, 7, 8]])
    output = policy.generate(prompts, max_new_tokens=140, stop_token_ids=[2])
    lengths = output["generation_lengths"]
    assert lengths.max() > 64
    assert len(lengths.unique()) > 3
    rows = {"input_ids": output["output_ids"], "input_lengths": output["unpadded_sequence_lengths"]}
    on_response = torch.arange(rows["input_ids"].shape[1]) >= prompts["input_lengths"][:, None]
    torch.testing.assert_close(
        output["logprobs"], Oracle(policy.config).logprobs(rows) * on_response, atol=1e-4, rtol=0
    )


def test_the_sampler_prefills_each_prefix_once(build):
    policy, embedded = build(), []
    embedding = policy.workers.worker.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: embedded.append(inputs[0].numel()))
    policy.generate(
        BatchedDataDict.from_sequences([[5, 6, 7, 8]] * 3 + [[5, 6, 9]] * 2), min_new_tokens=3, max_new_tokens=3
    )
    assert embedded == [5, 5, 5]


def test_kv_scales_map_the_largest_cached_value_to_fp8(build):
    policy, data = build(), branching_batch(101)
    model, largest = Oracle(policy.config).model, torch.zeros(2, 2)
    for ids, length in zip(data["input_ids"], data["input_lengths"], strict=True):
        layers = model(ids[None, :length], use_cache=True).past_key_values.layers
        largest = largest.maximum(
            torch.tensor([[part.abs().max().item() for part in (each.keys, each.values)] for each in layers])
        )
    scales = policy.calibrate_kv_scales(data)
    found = [[scales[f"model.layers.{layer}.self_attn.{kind}_scale"] for kind in "kv"] for layer in range(2)]
    torch.testing.assert_close(torch.tensor(found), largest / 448)


def test_a_forgotten_policy_frees_its_model(build):
    policy = build()
    policy.train(ROWS, likelihood)
    model = weakref.ref(policy.workers.worker.model)
    del policy
    gc.collect()
    assert model() is None


@attrs.frozen
class FlattenConfig:
    factor: float = 0.0


class Flatten(ModelTransform):
    """Scales the logits, and remembers the factor that it first had."""

    def after_build(self, saved):
        self.factor = saved.values["factor"] if saved else self.worker.config.section("flatten", FlattenConfig).factor
        self.worker.modules()[0].lm_head.register_forward_hook(lambda _, __, logits: logits * self.factor)

    @contextmanager
    def disabled(self):
        factor, self.factor = self.factor, 1.0
        yield
        self.factor = factor

    def state(self):
        return PluginState({"factor": self.factor})

    @staticmethod
    @keelrl.hookimpl
    def keelrl_model_transforms():
        return {"flatten": Flatten}

    @staticmethod
    @keelrl.hookimpl
    def keelrl_config_sections():
        return {"flatten": FlattenConfig}


def test_a_model_transform_changes_the_policy_but_not_the_reference_and_is_saved(build, tmp_path, request):
    keelrl.register(Flatten)
    request.addfinalizer(lambda: keelrl.unregister(Flatten))
    build(flatten={}).save_checkpoint(tmp_path)
    resumed = build(flatten={"factor": 2.0}, weights_path=tmp_path)
    assert torch.equal(resumed.get_reference_policy_logprobs(ROWS)["logprobs"], build().get_logprobs(ROWS)["logprobs"])
    assert resumed.get_logprobs(ROWS)["logprobs"][0, 1:].exp().tolist() == pytest.approx([1 / 101] * 2)


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        (
            "forward",
            lambda real: lambda self, packs, how, consume: real(self, packs, attrs.evolve(how, temperature=1), consume),
            "logprobs: off",
        ),
        ("step", lambda real: lambda self, lr: real(self, lr * 1.001), "gradient: off"),
        ("set_optimizer_steps", lambda real: lambda self, steps: None, "after a resume: off"),
    ],
)
def test_the_suite_catches_a_faulty_backend(method, fault, message, tiny, tmp_path):
    backend = keelrl.load_backend("dtensor")
    worker = type("Faulty", (backend.worker_class,), {method: fault(getattr(backend.worker_class, method))})
    with pytest.raises(AssertionError, match=message):
        keelrl.testing.check_policy(type("FaultyPolicy", (backend,), {"worker_class": worker}), tiny("llama"), tmp_path)


@pytest.fixture
def own_copy(tiny, tmp_path):
    """Return a model folder that the test may change, after replacing fields in one of its JSON files."""

    def make(file, **fields):
        folder = shutil.copytree(tiny("llama"), tmp_path / "model")
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))
        return folder

    return make


def test_every_eos_id_of_the_model_stops_a_response(own_copy):
    policy = keelrl.load_backend("dtensor").from_pretrained(own_copy("generation_config.json", eos_token_id=[2, 3]))
    output = policy.generate(BatchedDataDict(ROWS).repeat_interleave(20), max_new_tokens=200)
    last = output["output_ids"].gather(1, output["unpadded_sequence_lengths"][:, None] - 1)[:, 0]
    assert set(last[~output["truncated"]].tolist()) == {2, 3}


def test_a_stored_head_is_never_silently_replaced_by_a_tie(own_copy, build):
    backend, folder = keelrl.load_backend("dtensor"), own_copy("config.json", tie_word_embeddings=True)
    with pytest.raises(keelrl.ModelError, match="files hold a different lm_head"):
        backend.from_pretrained(folder)
    untied = backend.from_pretrained(folder, hf_config_overrides={"tie_word_embeddings": False})
    assert torch.equal(untied.get_logprobs(ROWS)["logprobs"], build().get_logprobs(ROWS)["logprobs"])


def test_a_model_cut_to_fewer_layers_exports(tiny, tmp_path):
    policy = keelrl.load_backend("dtensor").from_pretrained(tiny("qwen3"), hf_config_overrides={"num_hidden_layers": 1})
    policy.export_hf(tmp_path / "cut")
    expected = Oracle(keelrl.PolicyConfig(tmp_path / "cut")).logprobs(ROWS)
    torch.testing.assert_close(policy.get_logprobs(ROWS)["logprobs"], expected, atol=1e-4, rtol=0)
