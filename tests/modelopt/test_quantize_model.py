import pytest
import torch

from keelrl import ConfigError, DataError, ModelError, PolicyConfig
from keelrl.testing.oracle import load_plain
from keelrl.toolkit.hf import Pretrained
from keelrl_modelopt import get_forward_loop_func, get_tokenizer, quantize_model
from keelrl_modelopt.calibration.calibrating import load_whole
from keelrl_modelopt.compat import mtq
from tests.dtensor.published import write_fp8
from tests.modelopt.support import AWQ, FP8, INT4, INT8, LINES, SEARCH, SMOOTH

IDS = torch.arange(3, 43)[None]
ONLY_DOWN = """
quant_cfg:
  - {quantizer_name: "*", enable: false}
  - {quantizer_name: "*%s.weight_quantizer", cfg: {num_bits: 3, axis: 0}}
"""


@pytest.fixture
def model(tiny):
    return load_plain(tiny("llama"))


@pytest.fixture
def tokenizer(tiny):
    return get_tokenizer(tiny("llama"))


def input_ranges(model):
    found = ((name, getattr(module, "input_quantizer", None)) for name, module in model.named_modules())
    return {name: float(each.amax) for name, each in found if each is not None and each.is_enabled}


def largest_inputs(model, tokenizer):
    """The oracle: a plain model, one row at a time."""
    seen = {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, args, name=name: seen.update({name: max(seen.get(name, 0), float(args[0].abs().max()))})
            )
    with torch.no_grad():
        for line in LINES:
            model(**tokenizer(line, return_tensors="pt"))
    return seen


@pytest.mark.parametrize("section", [FP8, INT8, SMOOTH, AWQ, SEARCH], ids=str)
@torch.no_grad()
def test_a_format_changes_the_model_in_place_and_only_a_little(section, model, tokenizer, text, capsys):
    before = model(IDS).logits
    with torch.enable_grad():
        assert quantize_model(model, tokenizer=tokenizer, calib_size=8, data=text, **section) is model
    assert 1e-3 < (model(IDS).logits - before).norm() / before.norm() < 0.5
    assert capsys.readouterr().out == ""


def test_ranges_are_the_largest_inputs_of_the_rows_alone(model, tokenizer, text, tiny, capsys):
    quantize_model(model, "FP8_DEFAULT_CFG", tokenizer, 100, batch_size=4, data=text)
    assert input_ranges(model) == pytest.approx(largest_inputs(load_plain(tiny("llama")), tokenizer), rel=1e-5)
    assert "Calibrating" in capsys.readouterr().err


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_affect_the_ranges(side, model, tokenizer, tiny):
    batch = tokenizer(LINES, padding="max_length", max_length=90, padding_side=side, return_tensors="pt")
    mtq.quantize(model, mtq.FP8_DEFAULT_CFG, get_forward_loop_func(False, iter([batch])))
    assert input_ranges(model) == pytest.approx(largest_inputs(load_plain(tiny("llama")), tokenizer), rel=1e-5)


def test_a_format_that_needs_no_data_reads_none(model):
    quantize_model(model, tokenizer=None, calib_size=8, data="missing.txt", **INT4)
    layer = model.model.layers[0].mlp.down_proj
    assert len(layer.weight_quantizer(layer.weight)[0, :16].unique()) <= 15
    assert torch.equal(layer.weight_quantizer.amax[:, 0], layer.weight.view(-1, 16).abs().amax(1))


def test_a_yaml_file_chooses_the_layers(model, tmp_path):
    (tmp_path / "down.yaml").write_text(ONLY_DOWN % "down_proj")
    quantize_model(model, tmp_path / "down.yaml", None, 8)
    enabled = [name for name, each in model.named_modules() if getattr(each, "is_enabled", False)]
    assert enabled == [f"model.layers.{layer}.mlp.down_proj.weight_quantizer" for layer in range(2)]


def test_the_search_mixes_formats_within_the_budget(model, tokenizer, text):
    quantize_model(model, tokenizer=tokenizer, calib_size=8, data=text, **SEARCH)
    linears = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    bits = [{4: 4, (4, 3): 8}[q.num_bits] if (q := each.weight_quantizer).is_enabled else 16 for each in linears]
    sizes = torch.tensor([each.weight.numel() for each in linears])
    assert {4, 8} <= set(bits)
    assert not model.lm_head.weight_quantizer.is_enabled
    assert (sizes * torch.tensor(bits)).sum() / sizes.sum() <= 8
    assert not any(
        each.training or getattr(each, "gradient_checkpointing", False) for each in (model, *model.model.layers)
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"quant_cfg": "FP8_DEFAULT"}, ConfigError, "Did you mean 'FP8_DEFAULT_CFG'.*INT4_AWQ_CFG"),
        ({"quant_cfg": "quantize"}, ConfigError, "choices are: .*INT8_DEFAULT_CFG"),
        ({"quant_cfg": "INT4_AWQ_CFG"}, ConfigError, "128, does not divide the 32 features of .*q_proj.*block_size 32"),
        ({"quant_cfg": "NVFP4_DEFAULT_CFG"}, ConfigError, "needs CUDA"),
        ({"quant_cfg": "MXFP8_DEFAULT_CFG"}, ConfigError, "does not divide|needs CUDA"),
        ({"quant_cfg": "nowhere.yaml"}, ConfigError, "no file nowhere.yaml"),
        ({"quant_cfg": "no_layer.yaml"}, ConfigError, "inserts no quantizer"),
        ({"quant_cfg": "broken.yaml"}, ConfigError, "broken.yaml is not a ModelOpt"),
        ({"quant_cfg": "empty.yaml"}, ConfigError, "no quant_cfg list"),
        ({"quant_cfg": ["FP8_DEFAULT_CFG", "INT8_DEFAULT_CFG"]}, ConfigError, "auto_quantize_bits"),
        (FP8 | {"block_size": 16}, ConfigError, "no static blocks"),
        (SEARCH | {"auto_quantize_bits": 4}, ConfigError, "cannot get below"),
        (FP8 | {"calib_size": 0}, ConfigError, "calib_size"),
        (FP8 | {"data": "blank.txt"}, DataError, "blank.txt is empty"),
        (FP8 | {"data": "missing.jsonl"}, DataError, "Cannot read .*missing.jsonl"),
    ],
    ids=str,
)
def test_bad_input_is_named_and_leaves_the_model_alone(
    arguments, error, message, model, tokenizer, text, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("keelrl.device.has_cuda", lambda: False)
    files = {"no_layer.yaml": ONLY_DOWN % "typo", "broken.yaml": "quant_cfg: [", "empty.yaml": "", "blank.txt": "\n \n"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    modules, before = [(name, type(each)) for name, each in model.named_modules()], model(IDS).logits
    with pytest.raises(error, match=message):
        quantize_model(model, tokenizer=tokenizer, **{"calib_size": 8, "data": text} | arguments)
    assert [(name, type(each)) for name, each in model.named_modules()] == modules
    assert torch.equal(model(IDS).logits, before)


def test_a_model_is_not_quantized_twice(model):
    quantize_model(model, tokenizer=None, calib_size=1, **INT4)
    with pytest.raises(ModelError, match="quantized already"):
        quantize_model(model, tokenizer=None, calib_size=1, **INT4)


def test_calibration_sees_quantized_files_dequantized(tmp_path):
    expected = write_fp8("qwen3_moe", tmp_path)
    found = load_whole(Pretrained.open(PolicyConfig(str(tmp_path))), torch.float32)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)
