"""The user's own loss and advantage, where an algorithm has a place for them."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keelrl import BatchedDataDict, ConfigError, DataError
from keelrl_train.config.sections import TrainConfig
from keelrl_train.user_code import as_number, blamed, call_user_code, load_callable

_LOSS_ATTRIBUTES = ("needs_entropy", "needs_reference", "temperature", "active_rows")
_ERROR = "keelrl_error"
_ADVANTAGE_KEYWORDS = ("reward_terms", "episodes", "token_mask")


class UserLoss:
    """The `LossFunction` that the key `loss` names. It runs on the workers."""

    def __init__(self, config: TrainConfig, temperature: float | None = None) -> None:
        self.function, self.temperature = _load(config.loss, "loss"), temperature
        self._is_remote = config.cluster is not None
        vars(self).update(
            {name: getattr(self.function, name) for name in _LOSS_ATTRIBUTES if hasattr(self.function, name)}
        )
        _require_arguments(self.function, "loss", "logprobs", "data", "global_valid_seqs", "global_valid_toks")

    def __call__(self, logprobs: Tensor, data: BatchedDataDict[Any], *counts: Tensor) -> tuple[Tensor, dict[str, Any]]:
        try:
            return self._checked(logprobs, data, *counts)
        except DataError as error:
            if not self._is_remote:
                raise
            # An error would end the workers, and the unsaved steps with them. A gradient of NaN only skips the update.
            return logprobs.sum() * torch.nan, {_ERROR: str(error)}

    def _checked(self, logprobs: Tensor, data: BatchedDataDict[Any], *counts: Tensor) -> tuple[Tensor, dict[str, Any]]:
        if "advantages" in data:
            data.setdefault("old_logprobs", logprobs.detach())
        with blamed("The loss"):
            result = self.function(logprobs, data, *counts)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise DataError(f"The loss must return (loss, dict of metrics), not a {type(result).__name__}.")
        if logprobs.requires_grad and not getattr(result[0], "requires_grad", True):
            raise DataError("The loss has no gradient, so it would teach nothing. Compute it from `logprobs`.")
        return result[0], {name: as_number(value, f"The loss's metric {name!r}") for name, value in result[1].items()}


def loss_metrics(result: Mapping[str, Any]) -> Mapping[str, list[float]]:
    """Return the metrics of each micro-batch of a call to `train`, or raise what the user's loss raised there."""
    metrics: Mapping[str, list[Any]] = result["all_mb_metrics"]
    if _ERROR in metrics:
        raise DataError(metrics[_ERROR][0])
    return metrics


class UserAdvantage:
    """The function that the key `advantage` names."""

    def __init__(self, spec: Any) -> None:
        self.function = _load(spec, "advantage")
        self.wanted = [name for name in _ADVANTAGE_KEYWORDS if name in inspect.signature(self.function).parameters]
        _require_arguments(self.function, "advantage", "rewards", **dict.fromkeys(self.wanted))

    def __call__(self, rewards: Tensor, **offered: Any) -> Tensor:
        call = partial(self.function, rewards, **{name: offered[name] for name in self.wanted})
        result = call_user_code("The advantage", call)
        with blamed("Making a tensor of the advantage"):
            advantages = torch.as_tensor(result).detach().float().cpu()
        token_mask = offered["token_mask"]
        if advantages.shape == token_mask.shape:
            advantages = torch.where(token_mask, advantages, 0.0)
        elif advantages.shape != rewards.shape:
            shapes = f"{list(rewards.shape)}, or {list(token_mask.shape)} like its keyword `token_mask`"
            raise DataError(f"The advantage returned the shape {list(advantages.shape)}. It must be {shapes}.")
        if not advantages.isfinite().all():
            raise DataError("The advantage returned a value that is not finite. Are a group's rewards all equal?")
        return advantages


def _load(spec: Any, key: str) -> Callable[..., Any]:
    found = load_callable(spec, key)
    with blamed(f"{key}: the constructor", ConfigError):
        return found() if isinstance(found, type) else found


def _require_arguments(function: Callable[..., Any], key: str, *names: str, **keywords: None) -> None:
    try:
        inspect.signature(function).bind(*names, **keywords)
    except TypeError as error:
        optional = f", and those of {', '.join(_ADVANTAGE_KEYWORDS)} that it names" if key == "advantage" else ""
        raise ConfigError(f"{key}: it is called with {', '.join(names)}{optional}: {error}.") from None
