"""GRPO and its relatives, in one turn or many, in step with sampling or beside it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean, pstdev
from typing import Any

import attrs
import torch

from keelrl import BatchedDataDict, ConfigError, Policy
from keelrl.data import pad_rows
from keelrl_train import seeds
from keelrl_train.algorithms.advantages import group_advantages, overlong_penalty
from keelrl_train.algorithms.base import Algorithm, Inputs, Metrics, Preview, StepReport, as_batch, update
from keelrl_train.algorithms.losses import GrpoLoss
from keelrl_train.data.rendering import Tokens
from keelrl_train.rollout.episodes import Episode, Generate
from keelrl_train.rollout.measuring import held_out_metrics, term_means
from keelrl_train.timing import Stopwatch

LOGGER = logging.getLogger("keelrl.train")

MISMATCH_WARNING = 1.05
ASYNC_IMPORTANCE_CAP = 2.0


@attrs.frozen
class Rollout:
    """What one step learns from."""

    groups: list[list[Episode]]
    metrics: Metrics
    sampled_in_step: int

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]


class Grpo(Algorithm):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        config, options = self.config, self.config.grpo
        if not config.reward and config.environment is None:
            raise ConfigError(f"reward: {config.algorithm} needs one, such as exact, math or path/to/file.py:name.")
        if options.max_staleness and config.policy.generation.backend is None:
            raise ConfigError("grpo.max_staleness needs a separate generator: set policy.generation.backend.")
        if options.max_staleness and options.importance_cap is None:
            options = attrs.evolve(options, importance_cap=ASYNC_IMPORTANCE_CAP)
        if config.samples_per_prompt == 1:
            LOGGER.warning("samples_per_prompt is 1, so every advantage is 0 and the reward teaches nothing.")
        self.options = options
        self.loss = GrpoLoss(options, config.policy.generation.max_new_tokens)
        self.needs_reference = options.kl_coef > 0
        rows = config.prompts_per_step * config.samples_per_prompt
        self.updates_per_step = options.updates_per_rollout * self.optimizer_steps_for(rows)
        self.task = inputs.task(inputs.train)
        self.held_out = inputs.task(inputs.held_out) if inputs.held_out else None
        self.sampled_ahead: list[Rollout] = []

    def step(self, policy: Policy, step: int, clock: Stopwatch) -> StepReport:
        rollout = self.sampled_ahead.pop(0) if self.sampled_ahead else self._roll_out(policy.generate, step, clock)
        if self.options.max_staleness:
            metrics = self._learn_while_sampling(policy, rollout, step, clock)
        else:
            metrics = self._learn(policy, rollout, step, clock)
        return StepReport(metrics, [self.task.sample(one) for one in rollout.episodes[: self.config.saved_samples]])

    def evaluate(self, policy: Policy) -> Metrics:
        return held_out_metrics(policy, self.held_out, self.config.seed) if self.held_out else {}

    def example_rows(self) -> Iterator[list[int]]:
        return (prompt.ids for (prompt,) in self.task.prompts.chunks(1))

    def preview(self) -> Preview:
        trial = self.task.trial()
        return Preview({"episode": Tokens(trial.ids, trial.scored)}, trial)

    def state(self) -> dict[str, Any]:
        # The weights that sampled these will be gone, so a resumed run could not sample them again.
        return super().state() | {"sampled_ahead": [attrs.asdict(rollout) for rollout in self.sampled_ahead]}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.sampled_ahead = [
            Rollout(**saved | {"groups": [[Episode(**episode) for episode in group] for group in saved["groups"]]})
            for saved in state.get("sampled_ahead", ())
        ]

    def _roll_out(self, generate: Generate, step: int, clock: Stopwatch) -> Rollout:
        """Sample one step's groups. With dynamic sampling, prefer those whose rewards differ."""
        wanted, size = self.config.prompts_per_step, self.config.samples_per_prompt
        groups: list[list[Episode]] = []
        skipped_rows = 0
        while len(groups) < wanted * self.options.sampling_rounds and sum(map(_teaches, groups)) < wanted:
            seed = seeds.derive(self.config.seed, "rollout", self.position)
            prompts, skipped = self.draw(self.task.prompts)
            episodes = self.task.play(generate, prompts, size, seed, clock)
            groups += [episodes[first : first + size] for first in range(0, len(episodes), size)]
            skipped_rows += skipped
        metrics = _describe(groups) | {"skipped_rows": skipped_rows}
        if len(groups) > wanted:
            groups = sorted(groups, key=_teaches, reverse=True)[:wanted]
        return Rollout(groups, metrics, step)

    def _learn(self, policy: Policy, rollout: Rollout, step: int, clock: Stopwatch) -> Metrics:
        batch = self._batch(rollout)
        if self.updates_per_step > 1:
            with clock.phase("old_logprobs"):
                batch["old_logprobs"] = policy.get_scored_logprobs(self._active_only(batch))
        if self.needs_reference:
            with clock.phase("reference"):
                batch["reference_logprobs"] = policy.get_scored_logprobs(batch, reference=True)
        with clock.phase("train"):
            metrics, sums = update(policy, batch, self.loss, self.options.updates_per_rollout)
        if tokens := sums.get("computed_tokens"):
            totals = {"mismatch": "mismatch_sum", "kl": "kl_sum", "clip_fraction": "clipped_tokens"}
            metrics |= {name: sums[total] / tokens for name, total in totals.items() if total in sums}
        staleness = step - rollout.sampled_in_step
        if not staleness and metrics.get("mismatch", 1.0) > MISMATCH_WARNING:
            advice = "" if self.options.importance_cap else " grpo.importance_cap=2 corrects for it."
            LOGGER.warning("Sampler and trainer disagree: the mismatch is %.3f.%s", metrics["mismatch"], advice)
        return metrics | rollout.metrics | ({"staleness": staleness} if self.options.max_staleness else {})

    def _learn_while_sampling(self, policy: Policy, rollout: Rollout, step: int, clock: Stopwatch) -> Metrics:
        """Train in another thread, and meanwhile sample for later steps from the weights as they are now."""
        wanted = min(self.options.max_staleness, self.config.steps - step)
        if len(self.sampled_ahead) >= wanted:
            return self._learn(policy, rollout, step, clock)
        with clock.phase("refit"):
            policy.refit()
        with ThreadPoolExecutor(1, thread_name_prefix="keelrl-train") as trainer:
            learning = trainer.submit(self._learn, policy, rollout, step, clock)
            while len(self.sampled_ahead) < wanted:
                self.sampled_ahead.append(self._roll_out(partial(policy.generate, allow_stale=True), step, clock))
            return learning.result()

    def _batch(self, rollout: Rollout) -> BatchedDataDict[Any]:
        episodes = rollout.episodes
        limit, share = self.config.policy.generation.max_new_tokens, self.options.overlong_share
        shaped = [episode.reward + overlong_penalty(episode.longest_turn, limit, share) for episode in episodes]
        rewards = torch.tensor(shaped, dtype=torch.float64).view(len(rollout.groups), -1)
        batch = as_batch(episodes)
        batch["advantages"] = group_advantages(rewards, self.options).flatten()
        batch["sampler_logprobs"] = pad_rows([torch.tensor(episode.logprobs) for episode in episodes])
        batch["sample_mask"] = torch.tensor([not (self.options.mask_truncated and one.truncated) for one in episodes])
        return batch

    def _active_only(self, batch: BatchedDataDict[Any]) -> Mapping[str, Any]:
        size = self.config.policy.train_global_batch_size or batch.size
        active = [self.loss.active_rows(batch.slice(first, first + size)) for first in range(0, batch.size, size)]
        return {**batch, "sample_mask": torch.cat(active)}


def _teaches(group: Sequence[Episode]) -> bool:
    return any(episode.reward != group[0].reward for episode in group)


def _describe(groups: Sequence[Sequence[Episode]]) -> Metrics:
    """Measure everything that was sampled, whether or not it is trained on."""
    episodes = [episode for group in groups for episode in group]
    tokens = sum(sum(episode.scored) for episode in episodes)
    return {
        "reward": fmean(episode.reward for episode in episodes),
        **term_means(episodes, "reward/"),
        "reward_std": fmean(pstdev(episode.reward for episode in group) for group in groups),
        "uniform_groups": 1 - fmean(map(_teaches, groups)),
        # The mean surprise of sampled tokens estimates the entropy, and needs no pass over the vocabulary.
        "entropy": -sum(sum(episode.logprobs) for episode in episodes) / max(tokens, 1),
        "response_length": tokens / len(episodes),
        "truncated": fmean(episode.truncated for episode in episodes),
        "turns": fmean(episode.turns for episode in episodes),
    }
