"""Score a policy on held-out prompts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from keelrl import Policy
from keelrl_train import seeds
from keelrl_train.deadlines import STOP
from keelrl_train.rollout.drivers import Sampler
from keelrl_train.rollout.episodes import Episode, require_most_succeeded, succeeded
from keelrl_train.rollout.task import Task
from keelrl_train.timing import Stopwatch

ROWS_AT_ONCE = 256


def play_all(policy: Policy, task: Task, samples: int, seed: int) -> Iterator[list[Episode]]:
    """Yield the episodes of each prompt in turn. A single sample is greedy."""
    sampler, errors = Sampler.of(policy, greedy=samples == 1), []
    for number, prompts in enumerate(task.prompts.chunks(max(1, ROWS_AT_ONCE // samples))):
        STOP.check()
        episodes = task.play(sampler, prompts, samples, seeds.derive(seed, "eval", number), Stopwatch())
        errors += [episode.error for episode in episodes]
        yield from (episodes[first : first + samples] for first in range(0, len(episodes), samples))
    task.reward.close()
    require_most_succeeded(errors)


def held_out_metrics(episodes: Sequence[Episode], rows: int) -> dict[str, float]:
    sound = succeeded(episodes)
    failures = {"eval_failed_episodes": len(episodes) - len(sound)} if len(sound) < len(episodes) else {}
    return failures | {
        "eval_reward": fmean(episode.reward for episode in sound),
        **term_means(episodes, "eval_reward/"),
        **source_means(episodes, "eval_source/"),
        "eval_response_length": fmean(episode.sampled_tokens for episode in sound),
        "eval_skipped_rows": rows - len(episodes),
    }


def term_means(episodes: Iterable[Episode], prefix: str) -> dict[str, float]:
    """Average each term of the reward, before its weight, over the episodes that it applied to."""
    scores = defaultdict(list)
    for episode in episodes:
        for label, score in episode.reward_terms.items():
            scores[prefix + label].append(score)
    return {name: fmean(values) for name, values in scores.items()}


def source_means(episodes: Iterable[Episode], prefix: str) -> dict[str, float]:
    """Measure the episodes of each named source apart."""
    by_source = defaultdict(list)
    for episode in episodes:
        if episode.source is not None:
            by_source[f"{prefix}{episode.source}/"].append(episode)
    metrics: dict[str, float] = {}
    for name, own in by_source.items():
        metrics[f"{name}episodes"] = len(own)
        metrics[f"{name}reward"] = fmean(episode.reward for episode in own)
        metrics[f"{name}response_length"] = fmean(episode.sampled_tokens for episode in own)
        metrics |= term_means(own, f"{name}reward/")
    return metrics


def pass_at(k: int, samples: int, correct: int) -> float:
    """Return the chance that `k` of `samples`, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
