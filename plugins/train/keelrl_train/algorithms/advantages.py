"""From rewards to advantages. Groups are rows of a matrix, never found by comparing prompts."""

import torch
from torch import Tensor

from keelrl_train.config.sections import GrpoConfig

STD_FLOOR = 1e-4


def group_advantages(rewards: Tensor, config: GrpoConfig) -> Tensor:
    """Map rewards [groups, samples] to advantages. A group whose rewards are equal gets exactly 0."""
    rewards = rewards.double()
    samples = rewards.shape[1]
    if samples == 1:
        return torch.zeros_like(rewards, dtype=torch.float32)
    advantages = rewards - rewards.mean(dim=1, keepdim=True)
    if config.baseline == "leave_one_out":
        advantages *= samples / (samples - 1)
    if config.scale != "none":
        advantages /= rewards.std(dim=1 if config.scale == "group" else None, keepdim=True) + STD_FLOOR
    varies = (rewards != rewards[:, :1]).any(dim=1, keepdim=True)
    return torch.where(varies, advantages, 0.0).float()


def overlong_penalty(length: int, limit: int, share: float) -> float:
    """Return DAPO's soft penalty: 0 until the last `share` of `limit`, then falling to -1."""
    zone = round(share * limit)
    return -min(1.0, max(0, length - (limit - zone)) / zone) if zone else 0.0
