"""The losses, as keelrl's `LossFunction`s: each returns one micro-batch's share, and so do its metrics."""

from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

from keelrl_train.config.sections import GrpoConfig

Batch = Mapping[str, Any]
Share = tuple[Tensor, dict[str, Tensor]]

MAX_LOG_RATIO = 40.0  # Far outside any clip range, and far inside float32 once exponentiated.


@attrs.frozen
class GrpoLoss:
    """The policy gradient of GRPO and its relatives.

    Reads `advantages`, one for each row or laid out like `logprobs`. Where present, it also reads `old_logprobs`
    (without them the batch is on-policy), `sampler_logprobs` and `reference_logprobs`.
    """

    config: GrpoConfig = attrs.field(factory=GrpoConfig)
    max_new_tokens: int = 1
    """The length by which `normalize: constant` divides."""

    @property
    def needs_entropy(self) -> bool:
        return self.config.entropy_coef > 0

    def active_rows(self, data: Batch) -> Tensor:
        """Mark the rows that add to the loss. If none does, one is still computed, to measure the mismatch."""
        scored = scored_tokens(data).any(dim=1)
        if self.config.kl_coef or self.config.entropy_coef:
            return scored
        active: Tensor = scored & (_advantages(data) != 0).any(dim=1)
        return active if active.any() else scored & (scored.cumsum(0) == 1)

    def __call__(self, logprobs: Tensor, data: Batch, global_valid_seqs: Tensor, global_valid_toks: Tensor) -> Share:
        config, scored = self.config, scored_tokens(data)
        tokens, sequences = global_valid_toks.clamp(min=1), global_valid_seqs.clamp(min=1)
        lengths = scored.sum(dim=1, keepdim=True).clamp(min=1)
        old_logprobs = data.get("old_logprobs", logprobs.detach())

        log_ratio = token_log_ratio = _log_ratio(logprobs, old_logprobs, scored)
        if config.ratio == "sequence":
            log_ratio = log_ratio.sum(dim=1, keepdim=True) / lengths
        gains, clipped = self._objective(log_ratio.exp(), _advantages(data), torch.where(scored, logprobs, 0.0))
        token_losses = -gains
        metrics = {"computed_tokens": scored.sum(), "clipped_tokens": (scored & clipped).sum()}

        if "sampler_logprobs" in data:
            drift = _log_ratio(old_logprobs, data["sampler_logprobs"], scored)
            metrics["mismatch_sum"] = (drift.abs().exp() * scored).sum()
            if config.importance_cap or config.importance_floor:
                token_losses = token_losses * self._importance(drift)
        if config.kl_coef:
            gap = _log_ratio(data["reference_logprobs"], logprobs, scored)
            kl = (gap.expm1() - gap) * (token_log_ratio.exp() if config.unbiased_kl else 1)
            token_losses = token_losses + config.kl_coef * kl
            metrics["kl_sum"] = kl.detach().sum()

        divisors = {"token": tokens, "sequence": lengths * sequences, "constant": sequences * self.max_new_tokens}
        loss = (token_losses * scored / divisors[config.normalize]).sum()
        if config.entropy_coef:
            loss = loss - config.entropy_coef * torch.where(scored, data["entropy"], 0.0).sum() / tokens
        return loss, metrics

    def _objective(self, ratio: Tensor, advantages: Tensor, logprobs: Tensor) -> tuple[Tensor, Tensor]:
        """Return what each token gains, and whether its ratio was clipped."""
        config = self.config
        if config.objective == "sapo":
            steepness = torch.where(advantages > 0, *config.sapo_temperatures)
            gate = 4 / steepness * torch.sigmoid(steepness * (ratio - 1))
            return gate * advantages, torch.zeros_like(ratio, dtype=torch.bool)
        capped = ratio.clamp(max=config.ratio_cap or torch.inf)
        if config.objective == "cispo":
            return capped.detach() * advantages * logprobs, capped < ratio
        clip_high = config.clip_low if config.clip_high is None else config.clip_high
        plain, clipped = capped * advantages, ratio.clamp(1 - config.clip_low, 1 + clip_high) * advantages
        return torch.minimum(plain, clipped), clipped < plain

    def _importance(self, drift: Tensor) -> Tensor:
        """Return the weights that correct for a sampler other than the old policy."""
        if self.config.importance_level == "sequence":
            drift = drift.sum(dim=1, keepdim=True).clamp(max=MAX_LOG_RATIO)
        weights = drift.exp()
        bounded = weights.clamp(self.config.importance_floor, self.config.importance_cap)
        return bounded if self.config.importance_mode == "truncate" else torch.where(bounded == weights, weights, 0.0)


@attrs.frozen
class SftLoss:
    """The mean negative logprob of the scored tokens."""

    temperature: ClassVar[float] = 1.0

    def __call__(self, logprobs: Tensor, data: Batch, global_valid_seqs: Tensor, global_valid_toks: Tensor) -> Share:
        return -torch.where(scored_tokens(data), logprobs, 0.0).sum() / global_valid_toks.clamp(min=1), {}


@attrs.frozen
class DpoLoss:
    """The sigmoid loss of DPO. A pair is two rows with one `unit_id`, of which one is `chosen`.

    Reads those two columns, and `reference_logprobs` at temperature 1. Where a side takes several rows, one for
    each turn, `rows_per_pair` is the mean over the batch.
    """

    beta: float = 0.1
    temperature: ClassVar[float] = 1.0

    def __call__(self, logprobs: Tensor, data: Batch, global_valid_seqs: Tensor, global_valid_toks: Tensor) -> Share:
        rewards = self.beta * torch.where(scored_tokens(data), logprobs - data["reference_logprobs"], 0.0).sum(dim=1)
        margins = pair_sums(torch.where(data["chosen"], rewards, -rewards), data)
        rows_per_pair = data["rows_per_pair"][0] if "rows_per_pair" in data else 2
        pairs = (global_valid_seqs / rows_per_pair).clamp(min=1)
        metrics = {"margin": margins.detach().sum() / pairs, "accuracy": (margins > 0).sum() / pairs}
        return -torch.nn.functional.logsigmoid(margins).sum() / pairs, metrics


def pair_sums(values: Tensor, data: Batch) -> Tensor:
    units, pair_of_row = data["unit_id"].unique(return_inverse=True)
    return values.new_zeros(len(units)).index_add(0, pair_of_row, values)


def scored_tokens(data: Batch) -> Tensor:
    scored: Tensor = data["token_mask"].bool()
    return scored & data["sample_mask"].bool()[:, None] if "sample_mask" in data else scored


def _advantages(data: Batch) -> Tensor:
    advantages: Tensor = data["advantages"]
    return advantages if advantages.ndim == 2 else advantages[:, None]


def _log_ratio(above: Tensor, below: Tensor, scored: Tensor) -> Tensor:
    # Masked before anything is exponentiated: multiplying by the mask afterwards would make inf * 0.
    return torch.where(scored, above - below, 0.0).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
