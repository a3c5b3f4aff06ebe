"""SmolLM2 on real text and on the quickstart's task. Run with `-s` for the figures in docs/quantization.md."""

import json
import shutil
from pydoc_data.topics import topics

import pytest
from typer.testing import CliRunner

from keelrl.cli.app import build_app
from keelrl_train import train
from keelrl_train.evaluation import evaluate
from tests.train.support import EXAMPLES

pytestmark = pytest.mark.acceptance

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "most_loss_added", "most_size"),
    [
        ("FP8_DEFAULT_CFG", 0.1, 0.65),
        ("INT8_DEFAULT_CFG", 2.0, 0.65),
        ("INT4_AWQ_CFG", 0.5, 0.45),
        ("INT8_SMOOTHQUANT_CFG", 0.5, 0.65),
    ],
)
def test_held_out_loss_on_the_python_reference(name, most_loss_added, most_size, tmp_path):
    pages = (" ".join(page.split()) for _, page in sorted(topics.items()))
    (tmp_path / "pages.txt").write_text("\n".join(page for page in pages if len(page) > 1000), encoding="utf-8")
    options = ["--format", name, "--data", str(tmp_path / "pages.txt"), "--out", str(tmp_path / "out"), "--json"]
    options += [
        "--calib-size=8",
        "--held-out-size=8",
        "--max-sample-length=128",
        *["--block-size=64"] * ("AWQ" in name),
    ]
    report = json.loads(CliRunner().invoke(build_app(), ["quantize", MODEL, *options], catch_exceptions=False).stdout)
    print(name, report)
    assert 0 < abs(report["loss_after"] - report["loss_before"]) < most_loss_added
    assert report["bytes_after"] < most_size * report["bytes_before"]
    shutil.rmtree(tmp_path)


def test_four_bit_weights_hurt_a_model_that_was_trained_without_them(tmp_path):
    result = train(EXAMPLES / "quantized.yaml", policy={"modelopt": None}, output_dir=tmp_path)
    after = evaluate(EXAMPLES / "quantized.yaml", policy={"model_name": result.model_dir})["reward"]
    print("Full precision:", [line["eval_reward"] for line in result.metrics if "eval_reward" in line])
    print("Quantized after training:", after)
    assert after < result.metrics[-1]["eval_reward"] - 0.05
    shutil.rmtree(tmp_path)


def test_training_with_four_bit_weights_reaches_85_percent(tmp_path):
    metrics = train(EXAMPLES / "quantized.yaml", output_dir=tmp_path, eval_every=10).metrics
    print("Quantization-aware:", [line["eval_reward"] for line in metrics if "eval_reward" in line])
    print("Seconds a step:", sum(line.get("step_seconds", 0) for line in metrics) / (len(metrics) - 1))
    assert metrics[0]["eval_reward"] < 0.2
    assert metrics[-1]["eval_reward"] >= 0.85
    shutil.rmtree(tmp_path)
