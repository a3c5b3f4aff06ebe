import pytest

from keelrl_train.config.loading import merge
from tests.train.support import digits, write_jsonl, write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings(model, tmp_path):
    """Make the keys of a small GRPO run, with changes."""
    rows = [{"prompt": f"{n}+{n}=", "answer": str(2 * n), "chosen": "12", "rejected": "xy"} for n in range(8)]
    base = {
        "policy": {"model_name": model, "optimizer": {"lr": 1e-2}, "generation": {"max_new_tokens": 4}},
        "data": {"train": write_jsonl(tmp_path / "train.jsonl", rows)},
        "reward": digits,
        "steps": 2,
        "prompts_per_step": 4,
        "samples_per_prompt": 4,
        "checkpoint_every": None,
    }
    return lambda name="run", **changes: merge(base | {"output_dir": str(tmp_path / name)}, changes)
