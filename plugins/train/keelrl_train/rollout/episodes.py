"""What sampling leaves behind. A single response is an episode of one turn."""

from collections.abc import Sequence
from typing import Any

import attrs

from keelrl import Completion, DataError
from keelrl_train.data.rendering import Renderer


@attrs.define(kw_only=True)
class TokenRow:
    """One row of a training batch: tokens exactly as they were sampled, among those that the model was given."""

    ids: list[int] = attrs.field(factory=list)
    scored: list[bool] = attrs.field(factory=list)
    logprobs: list[float] = attrs.field(factory=list)

    def append(self, ids: Sequence[int], logprobs: Sequence[float] | None = None) -> None:
        """Add the model's tokens, which have logprobs, or the environment's."""
        self.ids += ids
        self.scored += [logprobs is not None] * len(ids)
        self.logprobs += [0.0] * len(ids) if logprobs is None else logprobs


@attrs.define(kw_only=True)
class Episode(TokenRow):
    """Its last row of tokens, and what it earned. It is plain data, so a checkpoint can hold it."""

    prompt: Any
    earlier_rows: list[TokenRow] = attrs.field(factory=list)
    """What an agent sampled before it rewrote its history, or beside the last row."""
    conversation: list[dict[str, Any]] = attrs.field(factory=list)
    """Every message in order, beginning with the prompt's."""
    prompt_messages: int = 0
    """How many of those came before the first reply."""
    reply: str = ""
    """The text of the last turn."""
    raw_reply: str = ""
    """The same with its markers."""
    turns: int = 0
    longest_turn: int = 0
    """In tokens."""
    truncated: bool = False
    versions: list[int] = attrs.field(factory=list)
    """The `weights_version` behind each sampled token, in the order of sampling. Batched sampling leaves it empty."""
    tool_calls: int = 0
    tool_errors: int = 0
    reward: float = 0.0
    reward_terms: dict[str, float] = attrs.field(factory=dict)
    turn_rewards: list[float] = attrs.field(factory=list)
    """What an environment's `step` paid for each turn. It is part of `reward`."""
    answer: Any = None
    """The row's, for a person to compare with."""
    row_index: int = 0
    source: str | None = None
    """The name of its row's source, in a mixture."""
    error: str | None = None
    """Why it failed. Such an episode has no reward, and is in no baseline and no loss."""

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Episode":
        rows: dict[str, Any] = {"earlier_rows": [TokenRow(**row) for row in saved.get("earlier_rows", ())]}
        return cls(**saved | rows)

    @property
    def prompt_length(self) -> int:
        return self.scored.index(True) if any(self.scored) else len(self.ids)

    @property
    def rows(self) -> list[TokenRow]:
        """The rows to train on. Each sampled token is scored in exactly one of them."""
        return [] if self.error else [*self.earlier_rows, self]

    @property
    def sampled_tokens(self) -> int:
        return sum(sum(row.scored) for row in self.rows)

    def count_turn(self, reply: Completion, renderer: Renderer) -> None:
        self.reply, self.raw_reply = renderer.decode(reply.token_ids), renderer.raw(reply.token_ids)
        self.turns += 1
        self.longest_turn = max(self.longest_turn, len(reply.token_ids))
        self.truncated |= reply.truncated
        self.versions += reply.weights_versions

    def earn(self, name: str, reward: float) -> None:
        self.reward += reward
        self.reward_terms[name] = self.reward_terms.get(name, 0.0) + reward

    def fail(self, error: Exception) -> None:
        self.error, self.reward, self.reward_terms = self.error or str(error), 0.0, {}


def succeeded(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.error is None]


def require_most_succeeded(errors: Sequence[str | None]) -> None:
    """Refuse to go on from the `error` of each episode, if most have one: what is left would be a biased few."""
    failures = [error for error in errors if error is not None]
    if 2 * len(failures) > len(errors):
        raise DataError(f"{len(failures)} of {len(errors)} episodes failed, too many to drop. The first: {failures[0]}")
