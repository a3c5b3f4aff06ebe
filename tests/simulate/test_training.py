"""Whole runs on the simulated GPU."""

import os
import subprocess
import sys

import pytest
import torch

from keelrl_simulate import simulated_gpu
from keelrl_train import train
from tests.train.conftest import model, settings  # noqa: F401
from tests.train.support import EXAMPLES, read_jsonl, same_weights, weights

# With the usual eps, AdamW blows the rounding noise of a gradient that is truly 0 up to a whole step.
KINDS = {"all weights": {"optimizer": {"eps": 1e-4}}, "lora": {"optimizer": {"eps": 1e-4}, "lora": {"rank": 4}}}


@pytest.mark.parametrize("kind", KINDS)
def test_in_float32_grpo_gives_the_cpus_weights(settings, model, kind):  # noqa: F811
    keys = {"policy": {"precision": "float32", **KINDS[kind]}, "grpo": {"kl_coef": 0.1}, "steps": 3}
    expected = weights(train(settings("cpu", **keys)).model_dir)
    with simulated_gpu() as gpu:
        found = weights(train(settings("gpu", **keys)).model_dir)
    assert gpu.operators["_fused_adamw_"] == 3
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert max((found[name] - before).abs().max() for name, before in weights(model).items()) > 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_in_bfloat16_a_resumed_run_is_the_run_that_never_stopped(settings, kind):  # noqa: F811
    keys = {"policy": KINDS[kind], "checkpoint_every": 1}
    with simulated_gpu() as gpu:
        whole = train(settings("whole", steps=3, **keys))
        train(settings("resumed", steps=1, **keys))
        resumed = train(settings("resumed", steps=3, **keys))
    assert gpu.operators["_fused_adamw_"] == 6
    assert gpu.operators["_varlen_attn_backward"] > 0
    assert same_weights(resumed.model_dir, whole.model_dir)


@pytest.mark.acceptance
def test_the_quickstart_learns(tmp_path):
    command = [sys.executable, "-m", "keelrl", "train", EXAMPLES / "quickstart.yaml", f"output_dir={tmp_path}"]
    subprocess.run(command, env=os.environ | {"KEELRL_DEVICE": "simulated"}, check=True)
    first, *_, last = read_jsonl(tmp_path / "metrics.jsonl")
    assert first["eval_reward"] < 0.2
    assert last["eval_reward"] >= 0.85
