import json

import pytest
import torch

import keelrl
from keelrl.testing import tiny_model
from keelrl.testing.batches import MixedLoss, branching_batch
from keelrl.toolkit import checkpoint
from keelrl.toolkit.checkpoint import saving
from tests.lora.checks import OPTIMIZER, assert_same_weights

DATA = branching_batch(101)


def start(model, backend="dtensor", **keys):
    return keelrl.load_backend(backend).from_pretrained(model, **{"lora": {"rank": 2}, "optimizer": OPTIMIZER} | keys)


def version(folder):
    return json.loads((folder / "index.json").read_text())["version"]


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "checkpoint"
    with start(tiny("llama")) as policy:
        policy.train(DATA, MixedLoss())
        policy.save_checkpoint(folder, folder)
    return folder


def test_a_checkpoint_has_only_the_adapters(saved, tiny):
    names = checkpoint.read_weights(saved)
    assert version(saved) == 2
    assert len(names) == 2 * 7 * 2
    assert all(".lora_" in name for name in names)
    start(tiny("llama"), weights_path=saved, optimizer_path=saved, precision="bfloat16").shutdown()


def test_a_base_that_differs_in_one_value_is_refused(saved, tiny, tmp_path):
    from safetensors.torch import load_file, save_file

    file = tiny_model("llama", tmp_path) / "model.safetensors"
    start(tmp_path, weights_path=saved).shutdown()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.embed_tokens.weight"][57, 3] *= 1.02
    save_file(tensors, file)
    with pytest.raises(keelrl.CheckpointError, match=rf"adapters that were trained on {tiny('llama')}.*not those"):
        start(tmp_path, weights_path=saved)


def test_adapters_alone_do_not_load_without_lora(saved, tiny):
    with pytest.raises(keelrl.CheckpointError, match="lora is not set"):
        start(tiny("llama"), weights_path=saved, lora=None)


@pytest.mark.parametrize("same_base", [True, False])
def test_version_1_opens_whole_and_loses_nothing_when_saved_again(same_base, tiny, tmp_path, monkeypatch):
    """It has the base too, and no adapters on experts."""
    attention = {"rank": 2, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    with start(tiny("qwen3_moe"), lora=attention) as policy, monkeypatch.context() as patch:
        patch.setattr(saving, "base_fingerprint", lambda _: None)
        policy.train(DATA, MixedLoss())
        policy.save_checkpoint(tmp_path / "old", tmp_path / "old")
        expected = policy.get_logprobs(DATA)["logprobs"]
    model = tiny("qwen3_moe") if same_base else tiny_model("qwen3_moe", tmp_path / "other", seed=1)
    with start(model, weights_path=tmp_path / "old", optimizer_path=tmp_path / "old") as policy:
        policy.save_checkpoint(tmp_path / "new")
    assert (version(tmp_path / "old"), version(tmp_path / "new")) == (1, 2 if same_base else 1)
    with start(model, weights_path=tmp_path / "new") as policy:
        torch.testing.assert_close(policy.get_logprobs(DATA)["logprobs"], expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("backend", ["dtensor", "megatron"])
def test_the_base_is_held_in_the_compute_type_and_exported_exactly(backend, tiny, tmp_path):
    with start(tiny("qwen3_moe"), backend, precision="bfloat16") as policy:
        types = {(shard.frozen, shard.data.dtype) for shard in policy.workers.worker.weight_shards()}
        assert types == {(True, torch.bfloat16), (False, torch.float32)}
        policy.export_hf(tmp_path / "untrained")
        policy.train(DATA, MixedLoss())
        policy.export_hf(tmp_path / "merged")
        policy.save_adapter(tmp_path / "adapter")
    assert_same_weights(tmp_path / "untrained", tiny("qwen3_moe"), atol=0)
    with start(tmp_path / "adapter", lora=None) as policy:
        policy.export_hf(tmp_path / "in float32")
    assert_same_weights(tmp_path / "merged", tmp_path / "in float32", atol=1e-6)


def test_saving_adapters_again_keeps_what_was_put_beside_them(tiny, tmp_path):
    with start(tiny("llama")) as policy:
        policy.save_adapter(tmp_path / "out")
        policy.save_checkpoint(tmp_path / "out" / "checkpoint")
        policy.save_adapter(tmp_path / "out")
    checkpoint.verify(tmp_path / "out" / "checkpoint")
