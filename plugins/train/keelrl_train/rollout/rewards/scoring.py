"""Call the terms of a reward the way TRL does, and check what they return."""

import inspect
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

import keelrl
from keelrl import ConfigError, DataError
from keelrl.toolkit.threads import start_thread
from keelrl_train.config.sections import RewardConfig
from keelrl_train.data.dataset import Row, Split, cell
from keelrl_train.deadlines import interruptible
from keelrl_train.user_code import call_user_code, load_callable, name_of, timed_out

Columns = Mapping[str, list[Any]]
Scores = list[float | None]

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "raw_completions")
_UNLESS_A_COLUMN = ("conversation", "environments")
_ONLY_BY_NAME = ("completion_ids", "raw_completions")


class Term:
    """One reward function, bound to the columns of one data set."""

    def __init__(self, config: RewardConfig, split: Split, answer_key: str) -> None:
        self.config = config
        named = isinstance(config.function, str) and ":" not in config.function and ".py" not in config.function
        self.function = keelrl.load_reward(config.function) if named else load_callable(config.function, "reward")
        self.label = config.label or (config.function if named else name_of(self.function))
        self._who = f"The reward {self.label!r}"
        self._parameters = inspect.signature(self.function).parameters.values()
        self._is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        self.needs = {
            parameter.name: self._column_for(parameter.name, split, answer_key, named)
            for parameter in self._parameters
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and parameter.name not in _ALWAYS_GIVEN
            and (parameter.name not in _UNLESS_A_COLUMN or split.find(parameter.name))
        }
        """The column behind each parameter that the function cannot do without."""
        self._named = named

    def check(self, row: Row) -> None:
        """Refuse a row that lacks what a named reward needs. In a table, a missing answer is a blank one."""
        for parameter, column in self.needs.items() if self._named else ():
            value = cell(row, column)
            if parameter == "answer" and isinstance(value, str) and not value.strip():
                raise DataError(f"the row has no {column!r}")

    def begin(self, columns: Columns) -> Callable[[], Scores]:
        """Start a concurrent function, and return what waits for its scores. Any other is called only then."""
        keywords, count = self._keywords(columns), len(columns["completions"])
        if not (self.config.threads or self._is_async):
            return partial(self._call, keywords, count, self.config.timeout_seconds)
        size, seconds = math.ceil(count / max(1, self.config.threads)), self.config.timeout_seconds
        deadline, futures = time.monotonic() + seconds, []
        for first in range(0, count, size):
            part = {name: values[first : first + size] for name, values in keywords.items()}
            futures.append(start_thread(partial(self._call, part, min(size, count - first), None), "keelrl-reward"))

        def finish() -> Scores:
            if interruptible(partial(wait, futures, max(0.0, deadline - time.monotonic()))).not_done:
                raise timed_out(self._who, seconds)
            return [score for future in futures for score in future.result()]

        return finish

    def _call(self, keywords: Columns, count: int, seconds: float | None) -> Scores:
        return self._checked(call_user_code(self._who, partial(self.function, **keywords), seconds), count)

    def _keywords(self, columns: Columns) -> Columns:
        declared = {parameter.name for parameter in self._parameters}
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters)
        sources = {name: name for name in columns if name in declared or (takes_any and name not in _ONLY_BY_NAME)}
        return {name: list(columns[column]) for name, column in (sources | self.needs).items()}

    def _column_for(self, parameter: str, split: Split, answer_key: str, named: bool) -> str:
        if parameter == "answer" and (named or not split.find("answer")):
            return split.column(answer_key, f"{self._who} needs it: set data.answer_key.")
        given = "`prompts`, `completions` and each other column"
        return split.column(parameter, f"{self._who} asks for it, and is called with {given}.")

    def _checked(self, result: Any, count: int) -> Scores:
        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple):
            raise DataError(f"{self._who} must return a list of {count} numbers, not {result!r:.80}.")
        if len(scores) != count:
            raise DataError(f"{self._who} returned {len(scores)} values for {count} completions.")
        return [None if score is None else finite(score, self._who) for score in scores]


class Reward:
    """The weighted sum of a run's reward functions."""

    def __init__(self, configs: Sequence[RewardConfig], split: Split, answer_key: str) -> None:
        self.terms = [Term(config, split, answer_key) for config in configs]
        labels = [term.label for term in self.terms]
        if len(set(labels)) < len(labels):
            raise ConfigError(f"reward: the terms {labels} must have different names. Give them a `label`.")

    def asks_for(self, keyword: str) -> bool:
        return any(keyword in inspect.signature(term.function).parameters for term in self.terms)

    def score(self, columns: Columns) -> list[tuple[float, dict[str, float]]]:
        """Return the total and the unweighted terms of each completion. A term that returns None does not apply."""
        waiting = [term.begin(columns) for term in self.terms]
        by_term = [(term, finish()) for term, finish in zip(self.terms, waiting, strict=True)]
        results = []
        for index, completion in enumerate(columns["completions"]):
            applied = [(term, score) for term, scores in by_term if (score := scores[index]) is not None]
            if self.terms and not applied:
                raise DataError(f"Every reward returned None for the completion {completion!r:.80}.")
            total = math.fsum(term.config.weight * score for term, score in applied)
            results.append((total, {term.label: score for term, score in applied}))
        return results


def finite(score: Any, who: str) -> float:
    """Return a reward as a float, if it is a finite number."""
    if not hasattr(score, "__float__") or not math.isfinite(score):
        shown = "NaN" if score != score else f"{score!r:.80}"
        raise DataError(f"{who} returned {shown}, which is not a finite number.")
    return float(score)
