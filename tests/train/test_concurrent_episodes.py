"""Episodes on their own clocks. Overlap is shown by rendezvous, never by a stopwatch."""

import asyncio
import sys
import threading
import time
from itertools import count

import pytest
import torch

from keelrl import DataError
from keelrl_train import Feedback, evaluate, train
from keelrl_train.algorithms.advantages import group_advantages
from keelrl_train.config.sections import GrpoConfig
from keelrl_train.rollout import concurrent
from tests.train.support import digits, read_jsonl, same_weights, weights

PATIENCE = 60


class Plain:
    def reset(self, row):
        self.row = row
        return row["prompt"]

    def step(self, reply):
        return Feedback("|", reward=digits([reply])[0])


class Async(Plain):
    async def step(self, reply):
        return Plain.step(self, reply)


def run(settings, factory, name="run", reward=None, steps=1, keys=None, **environment):
    environment = {"factory": factory, "max_turns": 2, **environment}
    return train(settings(name, environment=environment, reward=reward, steps=steps, **keys or {}))


def test_concurrent_episodes_sample_and_learn_what_those_in_lockstep_do(settings):
    keys = {"steps": 2, "keys": {"policy": {"optimizer": {"name": "sgd", "lr": 0.1}}}}
    expected = run(settings, Plain, "lockstep", **keys)
    for other in (run(settings, Async, "async", **keys), run(settings, lambda: Plain(), "threads", threads=3, **keys)):
        assert read_jsonl(other.output_dir / "samples.jsonl") == read_jsonl(expected.output_dir / "samples.jsonl")
        torch.testing.assert_close(weights(other.model_dir), weights(expected.model_dir), atol=1e-5, rtol=0)


def test_an_episode_takes_its_turns_while_another_waits(settings):
    numbers, finished, others_finished = count(), count(1), asyncio.Event()

    class OneIsSlow(Plain):
        number = None

        async def step(self, reply):
            if self.number is None:
                self.number = next(numbers)
                if self.number == 0:
                    await others_finished.wait()
                return Feedback("|")
            if next(finished) == 15:
                others_finished.set()
            return Feedback(reward=1.0, done=True)

    (line,) = run(settings, OneIsSlow, timeout_seconds=PATIENCE).metrics
    assert (line["turns"], line["reward"]) == (2, 1)


def test_threads_bound_the_calls_and_an_episode_keeps_its_thread(settings):
    together, running, most = threading.Barrier(4, timeout=PATIENCE), set(), []

    class Meeting(Plain):
        def __init__(self):
            self.thread = threading.current_thread()

        def step(self, reply):
            assert threading.current_thread() is self.thread is not threading.main_thread()
            running.add(self)
            together.wait()
            most.append(len(running))
            running.remove(self)
            return Feedback(reward=1.0, done=True)

    run(settings, Meeting, threads=4)
    assert (len(most), max(most)) == (16, 4)


def test_the_async_calls_of_an_episode_share_a_task(settings):
    class Connected(Async):
        async def reset(self, row):
            self.task = asyncio.current_task()
            return row["prompt"]

        async def close(self):
            closed.append(asyncio.current_task() is self.task)

    closed = []
    run(settings, Connected)
    assert closed == [True] * 17


def test_a_plain_environment_is_called_in_order_in_the_main_thread_and_may_run_a_loop(settings):
    calls, numbers = [], count()

    class Logged(Plain):
        def reset(self, row):
            self.number = next(numbers)
            calls.append(f"reset {self.number}")
            return super().reset(row)

        def step(self, reply):
            assert threading.current_thread() is threading.main_thread()
            asyncio.run(asyncio.sleep(0))
            calls.append(f"step {self.number}")
            return super().step(reply)

        def close(self):
            calls.append(f"close {self.number}")

    run(settings, Logged, keys={"prompts_per_step": 1, "samples_per_prompt": 2})
    checks = "reset 0, close 0, reset 1, close 1"
    assert ", ".join(calls) == f"{checks}, reset 2, reset 3, step 2, step 3, step 2, step 3, close 3, close 2"


async def _sleeps():
    await asyncio.sleep(PATIENCE)


async def _hides_its_cancellation():
    try:
        await asyncio.sleep(PATIENCE)
    except asyncio.CancelledError:
        return


def _failing(fault, closed, prompts=("0+0=",)):
    """An environment in which `fault` befalls the episodes of `prompts`."""

    class Failing(Plain):
        def step(self, reply):
            if self.row["prompt"] in prompts:
                fault()
            return super().step(reply)

        def close(self):
            closed.append(self)

    class AsyncFailing(Failing):
        async def step(self, reply):
            if self.row["prompt"] in prompts:
                await fault()
            return Plain.step(self, reply)

    return AsyncFailing if asyncio.iscoroutinefunction(fault) else Failing


async def _exits():
    sys.exit(0)


IN_ORDER = {"data": {"shuffle": False}, "samples_per_prompt": 2}


@pytest.mark.parametrize(
    ("fault", "environment", "message"),
    [
        (lambda: 1 / 0, {}, "raised ZeroDivisionError"),
        (lambda: next(iter(())), {"threads": 2}, "StopIteration"),
        (_exits, {}, "raised SystemExit"),
        (lambda: time.sleep(PATIENCE), {"timeout_seconds": 0.7}, "timed out"),
        (lambda: time.sleep(PATIENCE), {"timeout_seconds": 0.7, "threads": 2}, "timed out"),
        (_sleeps, {"timeout_seconds": 0.7}, "timed out"),
        (_hides_its_cancellation, {"timeout_seconds": 0.7}, "timed out"),
    ],
)
def test_a_failed_episode_stops_the_run_or_is_dropped(settings, caplog, fault, environment, message):
    closed = []
    with pytest.raises(DataError, match=f"The environment.*{message}"):
        run(settings, _failing(fault, closed), "stop", keys=IN_ORDER, **environment)
    assert any(each.row["prompt"] == "0+0=" for each in closed[1:])

    result = run(settings, _failing(fault, closed), "drop", keys=IN_ORDER, on_error="drop", **environment)
    samples = read_jsonl(result.output_dir / "samples.jsonl")
    assert result.metrics[0]["failed_episodes"] == 2
    assert [message in sample.get("error", "") for sample in samples] == [True] * 2 + [False] * 6
    assert result.metrics[0]["reward"] == pytest.approx(sum(sample["reward"] for sample in samples[2:]) / 6)
    assert caplog.text.count("An episode is dropped") == 1
    assert "Traceback" in caplog.text


def test_dropped_episodes_leave_the_update_of_a_run_without_them(settings):
    """The last group fails, so the others have the seeds of a run with one prompt fewer."""
    keys = {"data": {"shuffle": False}, "policy": {"optimizer": {"name": "sgd", "lr": 0.1}}}
    dropped = run(settings, _failing(lambda: 1 / 0, [], ["3+3="]), "dropped", keys=keys, on_error="drop")
    without = run(settings, Plain, "without", keys=keys | {"prompts_per_step": 3})
    assert dropped.metrics[0]["grad_norm"] > 0
    assert same_weights(dropped.model_dir, without.model_dir)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("baseline", ["mean", "leave_one_out"])
def test_a_failed_episode_is_in_no_baseline(baseline, scale):
    config, nan = GrpoConfig(baseline=baseline, scale=scale), float("nan")
    advantages = group_advantages(torch.tensor([[1, nan, 0, 5], [2, 2, 3, nan], [nan] * 4]), config)
    expected = group_advantages(torch.tensor([[1.0, 0, 5], [2, 2, 3]]), config)
    torch.testing.assert_close(advantages[0], torch.tensor([expected[0, 0], 0, *expected[0, 1:]]))
    torch.testing.assert_close(advantages[1], torch.tensor([*expected[1], 0]))
    assert not advantages[2].any()


def test_a_step_in_which_most_episodes_fail_stops(settings):
    factory = _failing(lambda: 1 / 0, [], ["0+0=", "1+1=", "2+2="])
    with pytest.raises(DataError, match=r"6 of 8 episodes failed.*ZeroDivisionError"):
        run(settings, factory, keys=IN_ORDER, on_error="drop")


def test_an_evaluation_counts_its_failures(settings, model):
    environment = {"factory": _failing(lambda: 1 / 0, [], ["7+7="]), "on_error": "drop"}
    keys = settings(environment=environment, reward=None, steps=1, data={"eval": 3})
    assert train(keys).metrics[0]["eval_failed_episodes"] == 1
    assert evaluate(model, threshold=0, **keys)["accuracy"] == pytest.approx(2 / 3)


def test_the_deadline_holds_when_async_code_blocks_the_event_loop(settings, monkeypatch):
    monkeypatch.setattr(concurrent, "GRACE_SECONDS", 0.2)
    released = threading.Event()

    async def blocks():
        released.wait(PATIENCE)

    with pytest.raises(DataError, match=r"timed out.*blocks the event loop"):
        run(settings, _failing(blocks, []), keys=IN_ORDER, timeout_seconds=0.2)
    assert run(settings, Async, "after").metrics[0]["turns"] == 2
    released.set()
