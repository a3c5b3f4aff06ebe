"""An adapter folder as `model_name`."""

import json

import peft
import pytest
import torch
from safetensors.torch import save_file

import keelrl
from keelrl.testing.batches import MixedLoss, branching_batch
from keelrl.testing.oracle import load_plain
from tests.lora.checks import OPTIMIZER, assert_same_weights

DATA = branching_batch(101)


def saved_by_peft(base, folder, **settings):
    """Return the model that the folder stands for."""
    torch.manual_seed(0)
    model = peft.get_peft_model(load_plain(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return model.merge_and_unload()


def start(model, backend="dtensor", **keys):
    return keelrl.load_backend(backend).from_pretrained(model, **keys)


@pytest.mark.parametrize(
    ("backend", "architecture", "settings"),
    [
        ("dtensor", "llama", {}),
        ("megatron", "llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("dtensor", "llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 3}}),
        ("dtensor", "llama", {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head"]}),
        ("dtensor", "gpt2", {"fan_in_fan_out": True}),
        ("megatron", "qwen3_moe", {"target_modules": "all-linear"}),
        (
            "dtensor",
            "gpt_oss",
            {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
        ("dtensor", "gpt_oss", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
    ],
)
def test_without_lora_the_adapter_is_merged(backend, architecture, settings, tiny, tmp_path):
    expected = saved_by_peft(tiny(architecture), tmp_path / "adapter", **settings)
    with start(tmp_path / "adapter", backend) as policy:
        assert policy.tokenizer is not None
        policy.export_hf(tmp_path / "merged")
    assert_same_weights(tmp_path / "merged", expected)


def test_an_adapter_for_each_projection_of_each_expert_is_merged(tiny, tmp_path):
    """peft wrote these before transformers fused the experts."""
    saved_by_peft(tiny("qwen3_moe"), tmp_path, target_modules=["q_proj"])
    expected, tensors = load_plain(tiny("qwen3_moe")), {}
    stack = expected.model.layers[1].mlp.experts.gate_up_proj.data
    for name, rows in {"gate_proj": slice(16), "up_proj": slice(16, 32)}.items():
        down, up = torch.randn(4, 32), torch.randn(16, 4)
        module = f"base_model.model.model.layers.1.mlp.experts.2.{name}"
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        stack[2, rows] += 3 * up @ down
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with start(tmp_path) as policy:
        policy.export_hf(tmp_path / "merged")
    assert_same_weights(tmp_path / "merged", expected)


@pytest.mark.parametrize("backend", ["dtensor", "megatron"])
def test_with_lora_the_adapter_is_trained_on_and_is_the_reference(backend, tiny, tmp_path):
    expected = saved_by_peft(tiny("llama"), tmp_path / "adapter")
    with start(tmp_path / "adapter", backend, lora={"rank": 6}, optimizer=OPTIMIZER) as policy:
        policy.export_hf(tmp_path / "before")
        before = policy.get_logprobs(DATA)["logprobs"]
        policy.train(DATA, MixedLoss())
        assert torch.equal(policy.get_reference_policy_logprobs(DATA)["logprobs"], before)
        assert (policy.get_logprobs(DATA)["logprobs"] - before).abs().max() > 0.1
        policy.export_hf(tmp_path / "after")
        policy.save_adapter(tmp_path / "further")
    assert_same_weights(tmp_path / "before", expected)
    further = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "further")
    assert_same_weights(tmp_path / "after", further.merge_and_unload())


@pytest.mark.parametrize(
    ("settings", "lora", "message"),
    [
        ({"use_dora": True}, None, "use_dora=True, and only plain LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "init_lora_weights"),
        ({"peft_type": "IA3"}, None, "peft_type='IA3'"),
        ({"base_model_name_or_path": None}, None, "does not name its base model"),
        ({"base_model_name_or_path": "/no/such/base"}, None, "base of the adapter.*/no/such/base"),
        ({"lora_alpha": "large"}, None, "adapter_config.json is malformed"),
        ({}, {"rank": 2}, "lora.rank is 2, but the adapter .* has 4"),
        ({}, {"target_modules": ["q_proj"]}, "also changes model.layers.0.self_attn.v_proj"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, lora, message, tiny, tmp_path):
    saved_by_peft(tiny("llama"), tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(keelrl.KeelError, match=message):
        start(tmp_path, lora=lora)


def test_an_adapter_of_another_model_or_a_damaged_one_is_refused(tiny, tmp_path):
    saved_by_peft(tiny("llama"), tmp_path)
    with pytest.raises(keelrl.ModelError, match=r"changes model\.layers\.1.*does not have"):
        start(tmp_path, hf_config_overrides={"num_hidden_layers": 1})
    with pytest.raises(keelrl.ModelError, match="but its base needs"):
        start(tmp_path, hf_config_overrides={"head_dim": 8})
    file = tmp_path / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(keelrl.ModelError, match="is damaged"):
        start(tmp_path)
    file.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(keelrl.ModelError, match="Pickled weights are never loaded"):
        start(tmp_path)
