import runpy
import shutil

import pytest

from keelrl_train import train
from tests.train.support import EXAMPLES


def agent_example(folder, warm_up=None, rl=None):
    warmed = train(EXAMPLES / "agent/warm_up.yaml", output_dir=folder / "warm", **warm_up or {}).model_dir
    keys = {"policy": {"model_name": warmed}, "checkpoint_every": None, "output_dir": folder / "rl"}
    return train(EXAMPLES / "agent/train.yaml", **keys, **rl or {}).metrics


def gym_example(folder, **keys):
    config = runpy.run_path(str(EXAMPLES / "gym_task.py"))["CONFIG"]
    return train(config, output_dir=folder / "gym", checkpoint_every=None, **keys).metrics


def test_a_tiny_version_of_each_example_runs(tiny, tmp_path):
    policy = {"model_name": tiny("llama", max_position_embeddings=512)}
    short = {"steps": 1, "prompts_per_step": 1, "samples_per_prompt": 2, "data": {"max_eval_rows": 2}}
    agent = agent_example(tmp_path, {"policy": policy, "steps": 1}, short)
    for metrics in (agent, gym_example(tmp_path, policy=policy, **short)):
        assert [("eval_reward" in line, "loss" in line) for line in metrics] == [(True, False), (True, True)]


@pytest.mark.acceptance
@pytest.mark.parametrize(("example", "gain"), [(agent_example, 0.5), (gym_example, 0.1)], ids=["agent", "gym"])
def test_each_example_improves_its_held_out_score(example, gain, tmp_path):
    before, *_, after = example(tmp_path)
    assert after["eval_reward"] >= before["eval_reward"] + gain
    shutil.rmtree(tmp_path)
