import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from keelrl import CheckpointError, ConfigError, DataError
from keelrl.cli.app import build_app
from keelrl.testing.batches import MixedLoss
from keelrl.testing.oracle import load_plain
from keelrl_modelopt import export_quantized, get_tokenizer, quantize_model
from tests.lora.test_folders import saved_by_peft
from tests.modelopt.support import (
    AWQ,
    DATA,
    FP8,
    INT4,
    INT8,
    LINES,
    NVFP4,
    PER_TOKEN,
    SEARCH,
    SMOOTH,
    TILES,
    logprobs,
    quantized_policy,
)
from tests.modelopt.unpacking import unpack

pytestmark = pytest.mark.slow

NORM_OF = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}


def times_its_norm(weights, name):
    """The exporter may move AWQ's smoothing from a weight to the norm before it. Their product stays."""
    layer, part, projection, _ = name.rsplit(".", 3)
    follows_norm = part in NORM_OF and projection not in ("o_proj", "down_proj")
    return weights[name] * (weights[f"{layer}.{NORM_OF[part]}.weight"] if follows_norm else 1)


@pytest.mark.parametrize(
    ("architecture", "section", "algorithm"),
    [
        ("llama", FP8, "FP8"),
        ("llama", PER_TOKEN, "FP8_PER_CHANNEL_PER_TOKEN"),
        ("llama", TILES, "FP8_PB_WO"),
        ("llama", SMOOTH, "W8A8_SQ_PER_CHANNEL"),
        ("llama", AWQ, "W4A16_AWQ"),
        ("llama", NVFP4, "NVFP4"),
        ("llama", SEARCH, "MIXED_PRECISION"),
        ("qwen3_moe", {"quant_cfg": "W4A16_NVFP4_CFG"}, "W4A16_NVFP4"),
    ],
    ids=str,
)
def test_packed_weights_equal_the_rounded_ones(architecture, section, algorithm, tiny, text, tmp_path):
    with quantized_policy(tiny(architecture), section, text) as policy:
        policy.train(DATA, MixedLoss())  # Some weights leave their ranges.
        policy.export_hf(tmp_path / "plain")
        export_quantized(policy, tmp_path / "packed")
        live = {shard.name: shard.data.clone() for shard in policy.workers.call("weight_shards")[0]}
    weights, packed = unpack(tmp_path / "packed")
    assert weights.keys() == live.keys()
    assert len(packed) >= 7
    assert "lm_head.weight" not in packed
    for name in packed:
        torch.testing.assert_close(times_its_norm(weights, name), times_its_norm(live, name), atol=1e-6, rtol=1e-5)
    assert json.loads((tmp_path / "packed/hf_quant_config.json").read_text())["quantization"]["quant_algo"] == algorithm
    assert json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]["quant_algo"] == algorithm
    assert (tmp_path / "packed/tokenizer.json").is_file()
    torch.testing.assert_close(load_file(tmp_path / "plain/model.safetensors"), live, atol=0, rtol=0)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(("architecture", "is_folded"), [("llama", True), ("deepseek_v3", False)])
def test_smoothing_moves_into_a_norm_only_if_nothing_else_reads_it(architecture, is_folded, tiny, text, tmp_path):
    """DeepSeek's shared experts are smoothed, and share their norm with a router and experts that are not."""
    plain, ids = tmp_path / "plain", torch.arange(3, 30)[None]
    with quantized_policy(tiny(architecture), AWQ | {"block_size": 8}, text) as policy:
        policy.export_hf(plain)
        export_quantized(policy, tmp_path / "packed")
    expected = load_plain(plain)(ids).logits
    served = load_file(plain / "model.safetensors") | unpack(tmp_path / "packed")[0]
    save_file(served, tmp_path / "served", {"format": "pt"})
    (tmp_path / "served").replace(plain / "model.safetensors")
    torch.testing.assert_close(load_plain(plain)(ids).logits, expected, atol=1e-4, rtol=0)
    stored = load_file(tmp_path / "packed/model.safetensors")
    assert ("model.layers.0.mlp.up_proj.pre_quant_scale" not in stored) == is_folded


def test_input_scales_are_those_of_modelopts_own_export(tiny, text, tmp_path):
    from modelopt.torch.export import export_hf_checkpoint

    with quantized_policy(tiny("llama"), INT8, text) as policy:
        export_quantized(policy, tmp_path / "ours")
    model = quantize_model(load_plain(tiny("llama")), tokenizer=policy.tokenizer, calib_size=8, data=text, **INT8)
    export_hf_checkpoint(model, export_dir=tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    assert "model.layers.0.mlp.down_proj.input_scale" in ours
    torch.testing.assert_close(ours, theirs)


def test_training_goes_on_unchanged_after_an_export(tiny, text, tmp_path):
    results = []
    for exports in (False, True):
        with quantized_policy(tiny("llama"), AWQ, text, optimizer={"lr": 1e-2}) as policy:
            for _ in range(2):
                policy.train(DATA, MixedLoss())
                if exports:
                    export_quantized(policy, tmp_path / "packed")
            results.append(logprobs(policy))
    assert torch.equal(*results)


def test_a_failed_export_leaves_nothing(tiny, text, tmp_path, caplog):
    out = tmp_path / "out"
    with quantized_policy(tiny("llama"), None, text) as policy, pytest.raises(ConfigError, match="not quantized"):
        export_quantized(policy, out / "packed")
    entries = [{"quantizer_name": "*", "enable": False}, {"quantizer_name": "*proj.weight_q*", "cfg": {"num_bits": 3}}]
    (tmp_path / "int3.yaml").write_text(json.dumps({"quant_cfg": entries}))
    policy = quantized_policy(tiny("llama"), {"quant_cfg": str(tmp_path / "int3.yaml")}, text)
    with policy, pytest.raises(ConfigError, match=r"no packed format .* int3 per tensor"):
        export_quantized(policy, out / "packed")
    assert not list(out.iterdir())
    assert "can be trained, but not packed" in caplog.text


def quantize(*arguments):
    result = CliRunner().invoke(build_app(), ["quantize", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@torch.no_grad()
def loss_of(model, tokenizer, lines):
    rows = [tokenizer(line, return_tensors="pt")["input_ids"] for line in lines]
    return sum(float(model(ids, labels=ids).loss) * (ids.numel() - 1) for ids in rows) / sum(len(x) - 1 for x in lines)


def test_the_command_measures_on_rows_that_it_did_not_calibrate_on(tiny, text, tmp_path):
    folder, out = tiny("llama", tie_word_embeddings=True), tmp_path / "out"
    report = json.loads(quantize(folder, "--out", out, "--data", text, "--format", "INT8_DEFAULT_CFG", "--json"))
    model, tokenizer = load_plain(folder), get_tokenizer(folder)
    assert report["loss_before"] == pytest.approx(loss_of(model, tokenizer, LINES[4:]), abs=1e-5)
    quantize_model(model, "INT8_DEFAULT_CFG", tokenizer, 4, data=text)
    assert report["loss_after"] == pytest.approx(loss_of(model, tokenizer, LINES[4:]), abs=1e-4)
    assert report["bytes_after"] == (out / "model.safetensors").stat().st_size < report["bytes_before"] / 2
    assert load_file(out / "model.safetensors")["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"


def test_the_command_packs_a_trained_model_under_its_own_calibration(tiny, text, tmp_path):
    with quantized_policy(tiny("llama"), INT4, text) as policy:
        policy.train(DATA, MixedLoss())
        policy.export_hf(tmp_path / "final")
    printed = quantize(tmp_path / "final", "--out", tmp_path / "out", "--dtype", "float32")
    assert "14 layers: weights int4 per block" in printed
    assert "not measured" in printed
    torch.testing.assert_close(unpack(tmp_path / "out")[0], load_file(tmp_path / "final/model.safetensors"))


def test_the_command_quantizes_the_inputs_of_experts(tiny, text, tmp_path):
    report = json.loads(quantize(tiny("qwen3_moe"), "--out", tmp_path / "out", "--data", text, "--json"))
    assert 0 < abs(report["loss_after"] - report["loss_before"]) < 0.1
    stored = load_file(tmp_path / "out/model.safetensors")
    assert stored["model.layers.1.mlp.experts.3.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert stored["model.layers.1.mlp.experts.3.up_proj.input_scale"] > 0


def test_the_command_leaves_nothing_half_made(tiny, text, tmp_path):
    with pytest.raises(CheckpointError, match="already holds something else"):
        quantize(tiny("llama"), "--out", tmp_path, "--data", text)
    text.write_text("")
    with pytest.raises(DataError, match="is empty"):
        quantize(tiny("llama"), "--out", tmp_path / "out", "--data", text)
    assert list(tmp_path.iterdir()) == [text]


def test_an_adapter_is_refused_rather_than_its_bare_base_quantized(tiny, text, tmp_path):
    saved_by_peft(tiny("llama"), tmp_path / "adapter")
    with pytest.raises(ConfigError, match=r"is a LoRA adapter\. Quantize a merged export"):
        quantize(tmp_path / "adapter", "--out", tmp_path / "out", "--data", text)
    with pytest.raises(ConfigError, match="modelopt: this starts from a whole model, not an adapter"):
        quantized_policy(tmp_path / "adapter", INT8, text)
