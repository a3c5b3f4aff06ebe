"""One step's groups of episodes, and their statistics."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean, pstdev
from typing import Any, Self

import attrs
import torch
from torch import Tensor

from keelrl import ConfigError
from keelrl_train.config.sections import TrainConfig
from keelrl_train.rollout.episodes import Episode, TokenRow, succeeded
from keelrl_train.rollout.measuring import source_means, term_means


@attrs.frozen
class Rollout:
    """What one step learns from."""

    groups: list[list[Episode]]
    metrics: dict[str, Any]
    sampled_in_step: int

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        return cls(**{**saved, "groups": [list(map(Episode.from_dict, group)) for group in saved["groups"]]})

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]

    @property
    def rows(self) -> list[TokenRow]:
        """The rows of the batch: one for each episode, but none for a failed one, and any number for an agent's."""
        return [row for episode in self.episodes for row in episode.rows]

    @property
    def owners(self) -> list[int]:
        """For each row, the place of its episode in `episodes`."""
        return [number for number, episode in enumerate(self.episodes) for _ in episode.rows]

    def by_row(self, table: Tensor) -> Tensor:
        """Give each row its episode's part of `[groups, samples]` or `[groups, samples, tokens]`."""
        values = table.flatten(0, 1)[self.owners]
        if table.ndim == 2:
            return values
        if any(episode.earlier_rows for episode in succeeded(self.episodes)):
            raise ConfigError("A value for each token needs episodes of one row, but the agent rewrote its history.")
        return values[:, : max(len(row.ids) for row in self.rows)]

    def table(self, measure: Callable[[Episode], float]) -> Tensor:
        """Return a number of each episode, as `[groups, samples]`. It is NaN for a failed one."""
        values = [[math.nan if episode.error else measure(episode) for episode in group] for group in self.groups]
        return torch.tensor(values, dtype=torch.float64)

    def reward_terms(self) -> dict[str, Tensor]:
        """Return such a table for each term of the reward, before its weight. It is NaN where a term does not apply."""
        names = dict.fromkeys(name for episode in self.episodes for name in episode.reward_terms)
        return {name: self.table(partial(_term, name)) for name in names}


def teaches(group: Sequence[Episode]) -> bool:
    return len({episode.reward for episode in succeeded(group)}) > 1


def describe(groups: Sequence[Sequence[Episode]], config: TrainConfig) -> dict[str, Any]:
    """Measure everything that was sampled and did not fail, whether or not it is trained on."""
    failed = sum(episode.error is not None for group in groups for episode in group)
    groups = list(filter(None, map(succeeded, groups)))
    episodes = [episode for group in groups for episode in group]
    tokens = sum(episode.sampled_tokens for episode in episodes)
    metrics = {
        "reward": fmean(episode.reward for episode in episodes),
        **term_means(episodes, "reward/"),
        **source_means(episodes, "source/"),
        "reward_std": fmean(pstdev(episode.reward for episode in group) for group in groups),
        "uniform_groups": 1 - fmean(map(teaches, groups)),
        # The mean surprise of sampled tokens estimates the entropy, and needs no pass over the vocabulary.
        "entropy": -sum(sum(row.logprobs) for episode in episodes for row in episode.rows) / max(tokens, 1),
        "response_length": tokens / len(episodes),
        "truncated": fmean(episode.truncated for episode in episodes),
        "turns": fmean(episode.turns for episode in episodes),
    }
    if failed or (config.environment and config.environment.on_error == "drop"):
        metrics["failed_episodes"] = failed
    if config.tools or any(episode.tool_calls for episode in episodes):
        metrics["tool_calls"] = fmean(episode.tool_calls for episode in episodes)
    if not config.agent and "tool_calls" in metrics:
        metrics["tool_errors"] = fmean(episode.tool_errors for episode in episodes)
    if config.agent:
        metrics["rows_per_episode"] = fmean(len(episode.rows) for episode in episodes)
    if config.grpo.in_flight_updates:
        metrics["mixed_versions"] = fmean(len(set(episode.versions)) > 1 for episode in episodes)
    return metrics


def _term(name: str, episode: Episode) -> float:
    return episode.reward_terms.get(name, math.nan)
