import json
import sys

import pytest

from keelrl import ConfigError, PluginError
from keelrl_train.run.trackers import open_trackers


def test_an_unknown_or_missing_tracker_is_named(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="Did you mean 'wandb'"), open_trackers(["wanb"], tmp_path, {}):
        pass
    (tmp_path / "wandb").mkdir()  # Old logs, which Python would import as an empty package.
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(PluginError, match="pip install wandb"), open_trackers(["wandb"], tmp_path, {}):
            pass


@pytest.mark.slow
def test_tensorboard_shows_one_curve_after_a_restart_and_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with open_trackers(["tensorboard"], tmp_path, {}) as trackers:
        for step, reward in [(1, 0.5), (2, 9.0), (3, 9.0), (2, 1.0), (3, 9.0), (4, 9.0)]:
            trackers.log(step, {"reward/exact": reward, "loss": float("nan"), "kl": None, "mfu_peak_source": "table"})
    with open_trackers(["tensorboard"], tmp_path, {}) as trackers:
        trackers.log(3, {"reward/exact": 2.0})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Tags()["scalars"] == ["reward/exact"]
    assert [(event.step, event.value) for event in events.Scalars("reward/exact")] == [(1, 0.5), (2, 1.0), (3, 2.0)]


@pytest.mark.slow
def test_a_tracker_that_fails_does_not_end_the_run(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("a file where the folder should go")
    with open_trackers(["tensorboard"], tmp_path, {}) as trackers:
        trackers.log(1, {"loss": 1.0})
        trackers.log(2, {"loss": 0.5})
    assert caplog.text.count("The tracker tensorboard failed") == 1


def wandb_records(path):
    """Parse an offline run, which is in LevelDB's log format. These runs are shorter than one of its blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position = path.read_bytes(), 7
    while position < len(data):
        size = int.from_bytes(data[position + 4 : position + 6], "little")
        yield Record.FromString(data[position + 7 : position + 7 + size])
        position += 7 + size


@pytest.mark.slow
def test_wandb_gets_config_and_metrics_and_a_resume_keeps_its_run(tmp_path, monkeypatch, request):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "DISABLE_GIT": "true", "X_DISABLE_META": "true"}
    settings |= {"X_DISABLE_STATS": "true", "X_DISABLE_MACHINE_INFO": "true", "X_SAVE_REQUIREMENTS": "false"}
    settings |= {f"{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    request.addfinalizer(wandb.teardown)

    def run(steps, ending=None):
        with open_trackers(["wandb"], tmp_path, {"policy": {"seed": 7}}) as trackers:
            for step in steps:
                trackers.log(step, {"loss": 1 / step, "kl": None})
            if ending:
                raise ending

    def latest_records():
        return list(wandb_records(next((tmp_path / "wandb/latest-run").glob("*.wandb"))))

    with pytest.raises(KeyError):
        run([1], KeyError())
    first = latest_records()
    (tmp_path / "wandb").rename(tmp_path / "earlier")  # Two offline runs in one second would share a folder.
    run([2, 4, 2])
    second = latest_records()

    def of_kind(records, kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    assert of_kind(first, "run")[0].run_id == of_kind(second, "run")[0].run_id
    assert values(of_kind(second, "run")[0].config.update)["policy"] == {"seed": 7}
    history = [values(record.item) for record in of_kind(second, "history")]
    assert [(row["step"], row["loss"], "kl" in row) for row in history] == [
        (2, 0.5, False),
        (4, 0.25, False),
        (2, 0.5, False),
    ]
    assert [of_kind(records, "exit")[0].exit_code for records in (first, second)] == [1, 0]
