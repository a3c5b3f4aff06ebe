"""Weights that change in mid-response, and episodes that go on across steps."""

import asyncio
import os
import signal
import time
from collections import Counter
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM

import keelrl
from keelrl import ConfigError
from keelrl_train import Feedback, Interrupted, train
from keelrl_train.algorithms.advantages import group_advantages
from keelrl_train.config.sections import GrpoConfig
from tests.train.support import digits, read_jsonl

pytestmark = pytest.mark.slow

PATIENCE = 60


@pytest.fixture
def in_flight(settings):
    def make(name="run", staleness=1, generation=None, **keys):
        policy = {"generation": {"backend": "hf", **(generation or {})}}
        grpo = {"in_flight_updates": True, "max_staleness": staleness}
        base = {"data": {"shuffle": False}, "prompts_per_step": 2, "samples_per_prompt": 2}
        return settings(name, policy=policy, grpo=grpo, **base | keys)

    return make


def prompts_by_step(folder):
    steps = {}
    for sample in read_jsonl(folder / "samples.jsonl"):
        steps.setdefault(sample["step"], set()).add(int(sample["prompt"][0]))
    return list(steps.values())


class Watcher:
    """Keeps each step's episodes, and the weights after it."""

    def __init__(self, folder):
        self.folder, self.episodes, self.steps_done = folder, [], 0

    def advantage(self, rewards, episodes):
        self.episodes.append([episode for group in episodes for episode in group])
        return group_advantages(rewards + torch.arange(rewards.shape[1]), GrpoConfig())

    def after_step(self, run):
        self.steps_done += 1
        run.policy.export_hf(self.folder / str(self.steps_done))

    def check_logprobs(self, model):
        """A turn that began after an update has the logprobs of the weights that its tokens name."""
        checked = 0
        for episode in (episode for step in self.episodes for episode in step):
            places = [place for place, scored in enumerate(episode.scored) if scored]
            for version in set(episode.versions):
                weights = AutoModelForCausalLM.from_pretrained(self.folder / str(version) if version else model)
                logprobs = weights(torch.tensor([episode.ids])).logits[0].log_softmax(-1)
                for place, its_version in zip(places, episode.versions, strict=True):
                    if its_version == version:
                        expected = logprobs[place - 1, episode.ids[place]].item()
                        assert episode.logprobs[place] == pytest.approx(expected, abs=1e-4)
                        checked += 1
        assert checked


def test_a_slow_episode_carries_over_and_is_waited_for_rather_than_dropped(in_flight, tmp_path, model):
    watcher = Watcher(tmp_path)

    class Sandbox:
        """The first prompt's tool returns only once another step has been trained and sent to the generator."""

        def reset(self, row):
            self.is_slow = row["prompt"] == "0+0="
            return row["prompt"]

        async def step(self, reply):
            while self.is_slow and watcher.steps_done < 2:
                await asyncio.sleep(0.01)
            return Feedback("|", reward=digits([reply])[0])

    environment = {"factory": Sandbox, "max_turns": 2, "timeout_seconds": PATIENCE}
    keys = in_flight(staleness=2, steps=4, environment=environment, reward=None)
    result = train(keys, advantage=watcher.advantage, callbacks=[watcher])
    steps = prompts_by_step(result.output_dir)
    assert 0 in steps[2]
    assert sorted(prompt for step in steps for prompt in step) == list(range(8))
    for step, (line, episodes) in enumerate(zip(result.metrics, watcher.episodes, strict=True)):
        assert line["staleness"] == step - min(min(episode.versions) for episode in episodes) <= 2
    assert result.metrics[2]["staleness"] == 2
    assert result.metrics[2]["mixed_versions"] >= 0.5
    watcher.check_logprobs(model)


def test_the_generator_takes_new_weights_in_mid_response(in_flight, tmp_path, model, monkeypatch):
    """Groups are sampled one at a time, and all but the first crawl for as long as they have the first weights."""
    watcher, numbers, submit = Watcher(tmp_path), count(), keelrl.Policy.submit

    def crawl(piece):
        time.sleep(0.1 * (piece.weights_versions[-1] == 0))

    def slowed(policy, *request, **options):
        return submit(policy, *request, **options, on_tokens=crawl if next(numbers) >= 2 else None)

    monkeypatch.setattr(keelrl.Policy, "submit", slowed)
    generation = {"max_new_tokens": 100, "min_new_tokens": 100, "batch_size": 2}
    keys = in_flight(staleness=2, steps=3, generation=generation, prompts_per_step=1)
    result = train(keys, advantage=watcher.advantage, callbacks=[watcher])
    episodes = [episode for step in watcher.episodes for episode in step]
    assert all(episode.versions == sorted(episode.versions) and len(episode.versions) == 100 for episode in episodes)
    assert max(line["mixed_versions"] for line in result.metrics) > 0
    watcher.check_logprobs(model)


def test_a_stopped_run_resumes_without_losing_or_repeating_a_prompt(in_flight):
    calls = []

    def stopping(completions):
        calls.append(completions)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return digits(completions)

    keys = in_flight(staleness=2, steps=4, reward=stopping, data={"shuffle": False})
    with pytest.raises(Interrupted):
        train(keys)
    result = train(keys)
    trained = Counter(sample["prompt"] for sample in read_jsonl(result.output_dir / "samples.jsonl"))
    assert trained == {f"{n}+{n}=": 2 for n in range(8)}


def test_dynamic_sampling_and_evaluation_keep_the_bound(in_flight):
    keys = in_flight(steps=4, eval_every=2, data={"eval": 2})
    metrics = train(keys, grpo={"sampling_rounds": 3}).metrics
    assert [line["staleness"] <= 1 for line in metrics[1:]] == [True] * 4
    assert ["eval_reward" in line for line in metrics] == [True, False, True, False, True]


def test_in_flight_updates_need_a_bound(settings):
    with pytest.raises(ConfigError, match=r"grpo\.in_flight_updates: needs a max_staleness"):
        train(settings(grpo={"in_flight_updates": True}))
