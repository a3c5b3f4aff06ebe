"""PPO: a critic values each sampled token, and generalized advantage estimation credits it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import attrs
import torch
from torch import Tensor

from keelrl import BatchedDataDict, Policy, PolicyConfig
from keelrl.data import pad_rows
from keelrl.schema import unstructure
from keelrl_train.algorithms.advantages import overlong_penalty
from keelrl_train.algorithms.base import Inputs, StepReport, update
from keelrl_train.algorithms.grpo import Grpo
from keelrl_train.algorithms.losses import Share, scored_tokens
from keelrl_train.config.models import PpoConfig
from keelrl_train.rollout.episodes import Episode, succeeded
from keelrl_train.rollout.groups import Rollout
from keelrl_train.timing import Stopwatch

_LIKE_THE_POLICYS = ("optimizer", "max_grad_norm", "train_global_batch_size", "max_total_sequence_length")


@attrs.frozen
class ValueLoss:
    """Half the squared error from `returns`, and no less than that of the value clipped around `old_values`."""

    clip: float | None = None

    def __call__(self, values: Tensor, data: Mapping[str, Any], _rows: Tensor, global_valid_toks: Tensor) -> Share:
        errors = (values - data["returns"]).square()
        if self.clip is not None:
            clipped = values.clamp(data["old_values"] - self.clip, data["old_values"] + self.clip)
            errors = torch.maximum(errors, (clipped - data["returns"]).square())
        return torch.where(scored_tokens(data), errors, 0.0).sum() / (2 * global_valid_toks), {}


def generalized_advantages(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Each row of both is one episode's sampled tokens, followed by zeros."""
    surprises = rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    advantages = surprises.T.contiguous()
    for token in reversed(range(len(advantages) - 1)):
        advantages[token].add_(advantages[token + 1], alpha=gamma * lam)
    return advantages.T


class Ppo(Grpo):
    """Time is counted in sampled tokens, so what an environment writes between turns costs no discount."""

    config_section = PpoConfig
    joints = ("loss",)

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        policy = self.config.policy
        self._critic_keys = {key: unstructure(getattr(policy, key)) for key in _LIKE_THE_POLICYS} | {"head": "value"}
        if "model_name" not in self.section.critic:
            self._critic_keys |= {"model_name": policy.model_name, "hf_config_overrides": policy.hf_config_overrides}
        self._critic_keys |= self.section.critic
        inputs.require_same_tokens("critic", PolicyConfig.from_dict(self._critic_keys))

    def start(self, policy: Policy) -> None:
        policy.named_models.add("critic", trainable=True, **self._critic_keys)

    def learn(self, policy: Policy, rollout: Rollout, step: int, clock: Stopwatch) -> StepReport:
        report = super().learn(policy, rollout, step, clock)
        batch, scored = self._batch, scored_tokens(self._batch)
        with clock.phase("critic"), policy.named_models.using("critic") as critic:
            metrics, _ = update(critic, batch, ValueLoss(self.section.value_clip), self.options.updates_per_rollout)
        values, returns = batch["old_values"][scored], batch["returns"][scored]
        explained = 1 - (returns - values).var(correction=0) / returns.var(correction=0)
        measured = {
            "value_loss": metrics["loss"],
            "value": values.mean().item(),
            "explained_variance": explained.item(),
        }
        return report + StepReport(measured)

    def advantages(self, rollout: Rollout) -> Tensor:
        """Mark every episode as one that teaches. `batch` puts the critic's estimates in their place."""
        return rollout.table(lambda episode: 1.0)

    def batch(self, policy: Policy, rollout: Rollout, clock: Stopwatch) -> BatchedDataDict[Any]:
        batch = self._batch = super().batch(policy, rollout, clock)
        with clock.phase("critic"), policy.named_models.using("critic") as critic:
            values = batch["old_values"] = critic.get_values(batch)["values"]
        rewards = [self._token_rewards(episode) for episode in succeeded(rollout.episodes)]
        counts, sampled = [len(each) for each in rewards], batch["token_mask"].bool()
        by_episode = pad_rows(values[sampled].split(counts))
        estimates = generalized_advantages(pad_rows(rewards), by_episode, self.section.gamma, self.section.lam)
        advantages = torch.zeros_like(values)
        advantages[sampled] = torch.cat([row[:count] for row, count in zip(estimates, counts, strict=True)])
        batch["returns"], scored = advantages + values, scored_tokens(batch)
        if self.section.whiten and scored.sum() > 1:
            advantages = (advantages - advantages[scored].mean()) / (advantages[scored].std() + 1e-8)
        batch["advantages"] = advantages * scored
        return batch

    def _token_rewards(self, episode: Episode) -> Tensor:
        """Pay each turn's reward on its last token, and the rest on the episode's last."""
        ends = [now and not after for row in episode.rows for now, after in pairwise([*row.scored, False]) if now]
        rewards, turn_ends = torch.zeros(len(ends)), torch.tensor(ends).nonzero()[:, 0]
        if len(turn_ends) == len(episode.turn_rewards):  # Turns with nothing between them cannot be told apart.
            rewards[turn_ends] = torch.tensor(episode.turn_rewards)
        limit, share = self.config.policy.generation.max_new_tokens, self.options.overlong_share
        rewards[-1:] += episode.reward + overlong_penalty(episode.longest_turn, limit, share) - rewards.sum()
        return rewards
