import json

import pytest
import typer
from transformers import LlamaConfig, MixtralConfig
from typer.testing import CliRunner

from keelrl import ConfigError, KeelError
from keelrl.cli.flops import flops
from keelrl.flops import get_hf_config


def run(*arguments):
    app = typer.Typer()
    app.command()(flops)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture
def folder(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 128, "vocab_size": 100}
    LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, head_dim=32).save_pretrained(tmp_path)
    return tmp_path


def test_json_gives_components_and_the_time_of_a_step(folder):
    options = ["--length", 8, "--rows", 10, "--device", "h100-pcie", "--count", 2, "--mfu", 0.5, "--json"]
    figures = json.loads(run(folder / "config.json", *options))
    assert figures["total_flops"] == sum(figures["flops_by_component"].values()) == 51_240_960
    assert figures["flops_by_component"]["LM head"] == 6 * 80 * 64 * 100
    assert figures["step_seconds"] == pytest.approx(51_240_960 / 756e12)


def test_the_table_shows_total_and_active_parameters(tmp_path):
    MixtralConfig().save_pretrained(tmp_path)  # The defaults are Mixtral 8x7B's sizes: 46.7B, of which 12.9B active.
    output = run(tmp_path, "--device", "B200")
    for expected in ("46,702,792,704 parameters, 12,879,925,248 active", "routed experts", "40% of 2250 TFLOP/s"):
        assert expected in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mfu", 40], "such as 0.4"),
        (["--device", "H100"], "Unknown device"),
        (["--device", "H200", "--dtype", "x"], "no peak"),
    ],
)
def test_a_bad_option_is_refused(folder, options, message):
    with pytest.raises(ConfigError, match=message):
        run(folder, *options)


def test_a_missing_or_damaged_config_is_refused(folder):
    with pytest.raises(KeelError, match="There is no file or folder"):
        run(folder / "gone.json")
    (folder / "config.json").write_text("{")
    with pytest.raises(KeelError, match="Cannot load the config"):
        run(folder)


def test_overrides_replace_fields_and_a_misspelt_one_is_refused(folder):
    assert get_hf_config(str(folder), num_hidden_layers=7).num_hidden_layers == 7
    with pytest.raises(ConfigError, match="Did you mean 'num_hidden_layers'"):
        get_hf_config(str(folder), num_hiden_layers=7)
