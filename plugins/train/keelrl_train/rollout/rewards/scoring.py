"""Add up the terms of a reward."""

import inspect
import math
from collections.abc import Callable, Sequence

from keelrl import ConfigError, DataError
from keelrl_train.config.sections import RewardConfig
from keelrl_train.data.dataset import Split
from keelrl_train.rollout.rewards.models import ModelTerm
from keelrl_train.rollout.rewards.styles import Columns, Progress
from keelrl_train.rollout.rewards.terms import Scores, Term, finite

__all__ = ["Reward", "Term", "finite"]


class Reward:
    """The weighted sum of a run's reward functions."""

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        split: Split,
        answer_key: str,
        style: str = "keelrl",
        progress: Progress | None = None,
    ) -> None:
        progress = progress or Progress()
        self.terms = [
            ModelTerm(config, split, progress) if config.model else Term(config, split, answer_key, style, progress)
            for config in configs
        ]
        labels = [term.label for term in self.terms]
        if len(set(labels)) < len(labels):
            raise ConfigError(f"reward: the terms {labels} must have different names. Give them a `label`.")

    def asks_for(self, keyword: str) -> bool:
        return any(keyword in inspect.signature(term.function).parameters for term in self.terms)

    def weight_of(self, name: str) -> float:
        """Return the weight of one of an episode's `reward_terms`: 0 for a term's details, 1 for an environment's."""
        weights = {term.label: term.config.weight for term in self.terms}
        return weights.get(name, 0.0 if any(name.startswith(f"{label}/") for label in weights) else 1.0)

    def score(self, columns: Columns) -> list[tuple[float, dict[str, float]]]:
        """Return the total and the unweighted terms of each completion. A term that returns None does not apply."""
        waiting = [term.begin(columns) for term in self.terms]
        by_term = [_with_advice(term, finish, columns) for term, finish in zip(self.terms, waiting, strict=True)]
        results = []
        for index, completion in enumerate(columns["completions"]):
            scores = {name: score for of_term in by_term for name, score in of_term[index].items()}
            weighted = [term.config.weight * scores[term.label] for term in self.terms if term.label in scores]
            if self.terms and not weighted:
                raise DataError(f"Every reward returned None for the completion {completion!r:.80}.")
            results.append((math.fsum(weighted), scores))
        return results

    def close(self) -> None:
        for term in self.terms:
            term.close()


def _with_advice(term: Term, finish: Callable[[], Scores], columns: Columns) -> Scores:
    try:
        return finish()
    except DataError as error:
        cause, is_chat = error.__cause__, not isinstance(columns["prompts"][0], str)
        indexed_a_string = (
            is_chat and isinstance(cause, TypeError | IndexError | AttributeError) and "str" in str(cause)
        )
        if term.style == "keelrl" and (
            indexed_a_string or (isinstance(cause, KeyError) and "trainer_state" in cause.args)
        ):
            raise DataError(f"{error}. If it was written for TRL, set reward_style: trl.") from cause
        raise
