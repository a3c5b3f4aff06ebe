"""An episode's conversation, as the page shows it."""

import json
from collections.abc import Mapping
from typing import Any

import attrs

TURNS_SHOWN = 60


@attrs.frozen
class Turn:
    speaker: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[str, ...] = ()
    reward: Any = None
    """What an environment paid for it."""


def turns_of(sample: Mapping[str, Any]) -> list[Turn]:
    """Return the messages of a line of `samples.jsonl`. A long episode loses its middle, and says how much."""
    turns = [_turn(message) for message in _listed(sample.get("conversation")) if isinstance(message, dict)]
    # From the end, since a prompt may hold replies of its own.
    replies = [place for place, turn in enumerate(turns) if turn.speaker == "assistant"]
    for place, reward in zip(reversed(replies), reversed(_listed(sample.get("turn_rewards"))), strict=False):
        turns[place] = attrs.evolve(turns[place], reward=reward)
    if len(turns) > TURNS_SHOWN:
        half = TURNS_SHOWN // 2
        turns[half:-half] = [Turn(f"{len(turns) - 2 * half} messages left out")]
    return turns


def _turn(message: Mapping[str, Any]) -> Turn:
    speaker = " ".join(str(message[key]) for key in ("role", "name") if message.get(key))
    calls = tuple(map(_call, _listed(message.get("tool_calls"))))
    return Turn(speaker, str(message.get("content") or ""), str(message.get("reasoning_content") or ""), calls)


def _call(call: Any) -> str:
    match call:
        case {"function": {"name": name, "arguments": dict(arguments)}}:
            written = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
            return f"{name}({', '.join(written)})"
    return json.dumps(call, ensure_ascii=False)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
