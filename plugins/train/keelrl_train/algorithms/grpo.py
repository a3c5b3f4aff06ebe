"""GRPO and its relatives, in one turn or many, in step with sampling or beside it."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean, pstdev
from typing import Any

import attrs
import torch
from torch import Tensor

from keelrl import BatchedDataDict, ConfigError, KeelError, LossFunction, Policy
from keelrl.data import pad_rows
from keelrl_train import seeds
from keelrl_train.algorithms.advantages import group_advantages, overlong_penalty, per_term_advantages
from keelrl_train.algorithms.base import (
    Algorithm,
    Inputs,
    Metrics,
    Preview,
    StepReport,
    as_batch,
    held_out_report,
    update,
    with_loss_metrics,
)
from keelrl_train.algorithms.joints import UserAdvantage, UserLoss
from keelrl_train.algorithms.losses import GrpoLoss
from keelrl_train.config.sections import FAMILY
from keelrl_train.data.rendering import Tokens
from keelrl_train.rollout.episodes import Episode, Generate
from keelrl_train.rollout.measuring import term_means
from keelrl_train.timing import Stopwatch

LOGGER = logging.getLogger("keelrl.train")

MISMATCH_WARNING = 1.05
ASYNC_IMPORTANCE_CAP = 2.0
_MEANS_OVER_TOKENS = {"mismatch": "mismatch_sum", "kl": "kl_sum", "clip_fraction": "clipped_tokens"}


@attrs.frozen
class Rollout:
    """What one step learns from."""

    groups: list[list[Episode]]
    metrics: Metrics
    sampled_in_step: int

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]

    def table(self, measure: Callable[[Episode], float]) -> Tensor:
        """Return a number of each episode, as `[groups, samples]`."""
        return torch.tensor([list(map(measure, group)) for group in self.groups], dtype=torch.float64)

    def reward_terms(self) -> dict[str, Tensor]:
        """Return such a table for each term of the reward, before its weight. It is NaN where a term does not apply."""
        names = dict.fromkeys(name for episode in self.episodes for name in episode.reward_terms)
        return {name: self.table(partial(_term, name)) for name in names}


class Grpo(Algorithm):
    """Samples and scores groups of episodes. A subclass changes `advantages`, `batch`, `self.loss` or `learn`."""

    joints = ("loss", "advantage")

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        config, options = self.config, self.config.grpo
        if not config.reward and config.environment is None:
            raise ConfigError(f"reward: {config.algorithm} needs one, such as exact, math or path/to/file.py:name.")
        if options.max_staleness and config.policy.generation.backend is None:
            raise ConfigError("grpo.max_staleness needs a separate generator: set policy.generation.backend.")
        if options.max_staleness and options.importance_cap is None:
            options = attrs.evolve(options, importance_cap=ASYNC_IMPORTANCE_CAP)
        if config.samples_per_prompt == 1 and config.algorithm in FAMILY and not (config.advantage or config.loss):
            LOGGER.warning("samples_per_prompt is 1, so every advantage is 0 and the reward teaches nothing.")
        self.options = options
        self.loss: LossFunction = GrpoLoss(options, config.policy.generation.max_new_tokens)
        if config.loss is not None:
            self.loss = UserLoss(config.loss)
        self.user_advantage = None if config.advantage is None else UserAdvantage(config.advantage)
        self.needs_reference |= options.kl_coef > 0 or getattr(self.loss, "needs_reference", False)
        rows = config.prompts_per_step * config.samples_per_prompt
        self.updates_per_step = options.updates_per_rollout * self.optimizer_steps_for(rows)
        self.task = inputs.task(inputs.train)
        self.held_out = inputs.task(inputs.held_out) if inputs.held_out else None
        self.sampled_ahead: list[Rollout] = []

    def step(self, policy: Policy, step: int, clock: Stopwatch) -> StepReport:
        rollout = self.sampled_ahead.pop(0) if self.sampled_ahead else self._roll_out(policy.generate, step, clock)
        learn = self._learn_while_sampling if self.options.max_staleness else self.learn
        return learn(policy, rollout, step, clock)

    def learn(self, policy: Policy, rollout: Rollout, step: int, clock: Stopwatch) -> StepReport:
        """Update the policy from one step's groups."""
        batch = self.batch(policy, rollout, clock)
        with clock.phase("train"):
            metrics, sums = update(policy, batch, self.loss, self.options.updates_per_rollout)
        totals = {name: sums.pop(total) for name, total in _MEANS_OVER_TOKENS.items() if total in sums}
        if tokens := sums.pop("computed_tokens", None):
            metrics |= {name: total / tokens for name, total in totals.items()}
        staleness = step - rollout.sampled_in_step
        if not staleness and metrics.get("mismatch", 1.0) > MISMATCH_WARNING:
            advice = "" if self.options.importance_cap else " grpo.importance_cap=2 corrects for it."
            LOGGER.warning("Sampler and trainer disagree: the mismatch is %.3f.%s", metrics["mismatch"], advice)
        metrics |= rollout.metrics | ({"staleness": staleness} if self.options.max_staleness else {})
        return StepReport(with_loss_metrics(metrics, sums, self.updates_per_step), self._samples(rollout, batch))

    def batch(self, policy: Policy, rollout: Rollout, clock: Stopwatch) -> BatchedDataDict[Any]:
        """Return the columns that the loss reads, with a row for each episode."""
        episodes = rollout.episodes
        batch = as_batch(episodes)
        batch["rewards"] = torch.tensor([episode.reward for episode in episodes])
        batch["advantages"] = self.advantages(rollout).flatten(0, 1)
        batch["sampler_logprobs"] = pad_rows([torch.tensor(episode.logprobs) for episode in episodes])
        batch["sample_mask"] = torch.tensor([not (self.options.mask_truncated and one.truncated) for one in episodes])
        if self.updates_per_step > 1:
            with clock.phase("old_logprobs"):
                batch["old_logprobs"] = policy.get_scored_logprobs(self._active_only(batch))
        if self.needs_reference:
            with clock.phase("reference"):
                batch["reference_logprobs"] = policy.get_scored_logprobs(batch, reference=True)
        return batch

    def advantages(self, rollout: Rollout) -> Tensor:
        """Return `[groups, samples]`, or `[groups, samples, tokens]`, laid out like the batch's `input_ids`."""
        limit, share = self.config.policy.generation.max_new_tokens, self.options.overlong_share
        penalties = rollout.table(lambda episode: overlong_penalty(episode.longest_turn, limit, share))
        rewards = rollout.table(lambda episode: episode.reward) + penalties
        if self.user_advantage:
            token_mask = as_batch(rollout.episodes)["token_mask"].bool().unflatten(0, rewards.shape)
            terms = rollout.reward_terms()
            return self.user_advantage(rewards, reward_terms=terms, episodes=rollout.groups, token_mask=token_mask)
        if self.options.per_term:
            weights = {term.label: term.config.weight for term in self.task.reward.terms}
            return per_term_advantages(rollout.reward_terms() | {"overlong penalty": penalties}, weights)
        return group_advantages(rewards, self.options)

    def evaluate(self, policy: Policy) -> StepReport:
        return held_out_report(policy, self.held_out, self.config)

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

    def _learn_while_sampling(self, policy: Policy, rollout: Rollout, step: int, clock: Stopwatch) -> StepReport:
        """Train in another thread, and meanwhile sample for later steps from the weights as they are now."""
        wanted = min(self.options.max_staleness, self.config.steps - step)
        if len(self.sampled_ahead) >= wanted:
            return self.learn(policy, rollout, step, clock)
        with clock.phase("refit"):
            policy.refit()
        with ThreadPoolExecutor(1, thread_name_prefix="keelrl-train") as trainer:
            learning = trainer.submit(self.learn, policy, rollout, step, clock)
            while len(self.sampled_ahead) < wanted:
                before = self.state()
                try:
                    self.sampled_ahead.append(self._roll_out(partial(policy.generate, allow_stale=True), step, clock))
                except KeelError as error:
                    report = learning.result()
                    self.restore(before)  # Those prompts are drawn again after a resume.
                    return report + StepReport(error=error)
            return learning.result()

    def _active_only(self, batch: BatchedDataDict[Any]) -> Mapping[str, Any]:
        if (active_rows := getattr(self.loss, "active_rows", None)) is None:
            return batch
        size = self.config.policy.train_global_batch_size or batch.size
        active = [active_rows(batch.slice(first, first + size)) for first in range(0, batch.size, size)]
        return {**batch, "sample_mask": torch.cat(active)}

    def _samples(self, rollout: Rollout, batch: BatchedDataDict[Any]) -> list[dict[str, Any]]:
        samples = []
        for row, episode in enumerate(rollout.episodes[: self.config.saved_samples]):
            advantage = batch["advantages"][row]
            if advantage.ndim:
                advantage = advantage[batch["token_mask"][row].bool()].mean().nan_to_num()
            samples.append(
                self.task.sample(episode) | {"group": row // len(rollout.groups[0]), "advantage": float(advantage)}
            )
        return samples


def _term(name: str, episode: Episode) -> float:
    return episode.reward_terms.get(name, math.nan)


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
