"""Call a reward function in the way that it was written for: keelrl's, TRL's or verl's."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import attrs

import keelrl
from keelrl_train.user_code import as_number, call_user_code, load_callable

Columns = Mapping[str, list[Any]]
Logged = list[tuple[str, float]]
Outcome = tuple[Any, Logged]
"""What a call returned, and what it logged."""

TRL_KEYWORDS = ("trainer_state", "log_metric", "log_extra")


@attrs.define
class Progress:
    """What a run tells its rewards, and what they log in return."""

    state: dict[str, Any] = attrs.field(factory=dict)
    """Fields of transformers' `TrainerState`."""
    logged: Logged = attrs.field(factory=list)
    policy: "keelrl.Policy | None" = None  # Quoted, or every grader's process would import torch.
    """The one that is running, beside which a reward model does."""

    def trainer_state(self) -> SimpleNamespace:
        """Return all those fields as plain data, which a grader's process reads without importing torch."""
        from transformers import TrainerState

        return SimpleNamespace(**vars(TrainerState(**self.state)))

    def take_means(self) -> dict[str, float]:
        logged, self.logged, values = self.logged, [], defaultdict(list)
        for name, value in logged:
            values[name].append(value)
        return {name: fmean(values[name]) for name in sorted(values)}


def is_named(spec: Any) -> bool:
    return isinstance(spec, str) and ":" not in spec and ".py" not in spec


def load_reward(spec: Any) -> Callable[..., Any]:
    return keelrl.load_reward(spec) if is_named(spec) else load_callable(spec, "reward")


def as_messages(columns: Columns) -> list[Any]:
    """Return the completions as TRL gives them: messages where the prompt was messages."""
    turns = columns.get("completion_messages") or [None] * len(columns["completions"])
    return [
        text if isinstance(prompt, str) else messages or [{"role": "assistant", "content": text}]
        for prompt, text, messages in zip(columns["prompts"], columns["completions"], turns, strict=True)
    ]


@attrs.frozen
class Call:
    """One call for some completions. It holds no function, so that it can be sent to a process that has loaded that."""

    who: str
    columns: Columns
    """By keyword."""
    count: int
    one_by_one: bool = False
    """As verl does."""
    trl_keywords: tuple[str, ...] = ()
    trainer_state: Any = None

    def part(self, first: int, size: int) -> "Call":
        columns = {name: values[first : first + size] for name, values in self.columns.items()}
        return attrs.evolve(self, columns=columns, count=min(size, self.count - first))

    def __call__(self, function: Callable[..., Any], seconds: float | None = None) -> Outcome:
        logged: Logged = []

        def log_metric(name: str, value: Any) -> None:
            logged.append((str(name), as_number(value, f"The metric {name!r}")))

        offered = {"trainer_state": self.trainer_state, "log_metric": log_metric, "log_extra": lambda *_, **__: None}
        call = partial(function, **self.columns, **{name: offered[name] for name in self.trl_keywords})
        return call_user_code(self.who, partial(self._each, function) if self.one_by_one else call, seconds), logged

    def _each(self, function: Callable[..., Any]) -> Any:
        async def gathered() -> list[Any]:
            return await asyncio.gather(*results)

        results = [
            function(**{name: values[row] for name, values in self.columns.items()}) for row in range(self.count)
        ]
        return gathered() if inspect.iscoroutine(results[0]) else results
