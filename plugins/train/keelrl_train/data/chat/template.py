"""Prompts, rows to learn and the text between turns, from one chat template. Each result is checked piece by piece."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice, takewhile
from typing import Any, NamedTuple

import attrs

from keelrl import DataError
from keelrl_train.data.chat.borders import Borders
from keelrl_train.data.chat.dialect import ASK, KEY, REPLY, RESULT, THOUGHT, TOOL, TRIAL_TOOLS, VALUES, Dialect
from keelrl_train.data.chat.messages import Message
from keelrl_train.data.chat.tracing import Piece, Trace, trace

LOGGER = logging.getLogger("keelrl.train")


class Span(NamedTuple):
    """A reply in a text. Its stop token lies from `stop` to `end`."""

    start: int
    stop: int
    end: int


@attrs.frozen
class TextRow:
    text: str
    replies: list[Span]


class Template:
    """How a tokenizer's chat template behaves with some `variables`, which are JSON so that they can be a key."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], variables: str, has_tools: bool) -> None:
        model = getattr(tokenizer, "name_or_path", None)
        self.name = f"the chat template of {model}" if model else "the chat template"
        self.dialect = Dialect(tokenizer, json.loads(variables), TRIAL_TOOLS if has_tools else None)
        self.borders = Borders(self.dialect, tokenizer, stop_ids)

    def prompt(self, messages: Sequence[Message], tools: Any) -> str:
        """Render messages for the model to continue. A last message of the assistant is left open."""
        is_open = messages[-1]["role"] == "assistant"
        ending = "continue_final_message" if is_open else "add_generation_prompt"
        traced = self._trace(self._without_stops(messages), tools, **{ending: True})
        self._require(self._needed(traced.pieces, messages, len(messages) - is_open))
        return traced.text

    def rows(
        self, messages: Sequence[Message], tools: Any, learned: Sequence[int], check: Callable[[str], object]
    ) -> list[TextRow]:
        """Render a conversation so that each reply in `learned` is in one row, whole, after all that it answers.

        That is one row, unless the template writes a reply otherwise once later messages follow. `check` sees each
        row's text at once, the longest first.
        """
        messages = self._without_stops(messages)
        for turn in learned:
            if stop := self.borders.stop.search(str(messages[turn])):
                raise DataError(f"message {turn + 1} has the stop token {stop[0]} inside it, where a model would stop")
        whole = self._trace(messages, tools)
        spans = self._spans(whole, messages, learned)
        if len(spans) == len(learned):
            check(whole.text)
            return [TextRow(whole.text, list(spans.values()))]
        rows: list[TextRow] = []
        pending = list(learned)
        while pending:
            row, earlier = self._row_ending_at(pending.pop(), messages, tools, pending)
            check(row.text)
            pending = [turn for turn in pending if turn not in earlier]
            host = next((one for one in rows if one.text.startswith(row.text[: row.replies[-1].end])), None)
            if host is None:
                rows.insert(0, row)
            else:
                host.replies[:] = sorted([*host.replies, *row.replies])
        return rows

    def after_reply(self, messages: Sequence[Message], turn: int, tools: Any, last: str) -> str:
        """Return the text from the end of the sampled reply at `turn`, whose last token is `last`, to the next one."""
        messages = [*self._stand_ins(messages, turn), *messages[turn + 1 :]]
        traced = self._trace(messages, tools, add_generation_prompt=True)
        own = [piece for piece in traced.pieces if piece.turn == turn]
        later = self._needed([piece for piece in traced.pieces if piece.turn > turn], messages, len(messages))
        self._require([*own, *later])
        start = max(piece.at + len(piece.text) for piece in own if piece.at is not None)
        end = min((piece.at for piece in later if piece.at is not None), default=len(traced.text))
        has_calls = "tool_calls" in messages[turn]
        return self.borders.after_sampled(traced.text[start:end], last, has_calls) + traced.text[end:]

    def _stand_ins(self, messages: Sequence[Message], last: int) -> Iterator[Message]:
        """Yield the messages up to `last`, with harmless replies. What a model wrote is never rendered again."""
        for turn, message in enumerate(messages[: last + 1]):
            if message["role"] != "assistant":
                yield message
                continue
            results = list(takewhile(lambda one: one["role"] == "tool", islice(messages, turn + 1, None)))
            if not results or not self.dialect.has_calls:
                yield REPLY
                continue
            # An environment gives results without saying what was called, and some templates show none without that.
            calls = message.get("tool_calls") or [{"function": {"name": one.get("name", "tool")}} for one in results]
            calls = calls if self.dialect.has_parallel_calls else calls[:1]
            empty = [
                {"type": "function", **one, "function": {**one["function"], "arguments": {KEY: VALUES[0]}}}
                for one in calls
            ]
            yield {"role": "assistant", "content": "", "tool_calls": empty}

    def _row_ending_at(
        self, turn: int, messages: Sequence[Message], tools: Any, others: Sequence[int]
    ) -> tuple[TextRow, dict[int, Span]]:
        """Join a reply to the prompt that the model would have had. Also return which `others` that holds whole."""
        prompt = self._trace(messages[:turn], tools, add_generation_prompt=True)
        ended = self._trace(messages[: turn + 1], tools)
        own = ended.pieces[len(prompt.pieces) :]
        self._require([*self._needed(prompt.pieces, messages, turn), *own])
        # The two texts may differ in their histories, so they are joined at the last piece before the reply.
        cut = joint = 0
        for one, other in zip(prompt.pieces, ended.pieces, strict=False):
            if one.at is not None and other.at is not None and one.at >= cut:
                length = shared_length(one.text, prompt.text[one.at : one.at + len(one.text)])
                cut, joint = one.at + length, other.at + length
        places = [piece.at for piece in own if piece.at is not None]
        common = shared_length(prompt.text[cut:], ended.text[joint:])
        first = min(places, default=len(ended.text))
        start = self.borders.reply_start(ended.text, messages[turn - 1]["role"], joint, first)
        if cut + common == len(prompt.text):
            start = max(start or 0, joint + common)
        elif start is None:  # The prompt opens the reply in a way that this one does not follow.
            start = joint + len(re.sub(r"<[^<>]*$", "", ended.text[joint : joint + common]))
        reply = ended.text[start:]
        if not self.borders.stop.search(reply):
            reply += (self.borders.after_calls if "tool_calls" in messages[turn] else self.borders.after_text) or ""
        stop = self.borders.stop.search(reply)
        if stop is None or not all(0 <= place - start < stop.start() for place in places):
            raise DataError(f"{self.name} does not write message {turn + 1} as one reply that ends in a stop token")
        context = prompt.text[:cut] + ended.text[joint:start]
        span = Span(len(context), len(context) + stop.start(), len(context) + stop.end())
        earlier = {key: one for key, one in self._spans(prompt, messages, others).items() if one.end <= cut + common}
        return TextRow(context + reply, [*earlier.values(), span]), earlier

    def _spans(self, traced: Trace, messages: Sequence[Message], turns: Sequence[int]) -> dict[int, Span]:
        """Find those of the replies that are whole, follow all that came before them, and end in a stop token."""
        by_turn = defaultdict(list)
        for piece in traced.pieces:
            by_turn[piece.turn].append(piece)
        ceilings, ceiling = {}, len(traced.text)
        for turn in reversed(range(len(messages))):
            ceilings[turn] = ceiling
            ceiling = min([ceiling, *(piece.at for piece in by_turn[turn] if piece.at is not None)])
        spans, wanted, floor, is_forgetful = {}, set(turns), 0, False
        for turn, message in enumerate(messages):
            places = [piece.at for piece in by_turn[turn] if piece.at is not None]
            lost = [piece for piece in by_turn[turn] if piece.at is None]
            if turn in wanted and places and not lost and not is_forgetful:
                start = self.borders.reply_start(traced.text, messages[turn - 1]["role"], floor, min(places))
                stop = None if start is None else self.borders.stop.search(traced.text, start, ceilings[turn])
                if start is not None and stop and stop.start() > max(places):
                    spans[turn] = Span(start, *stop.span())
            if self._needed(lost, messages, math.inf):
                break
            # Reasoning that is dropped here may still have been in sight of the replies before the next question.
            is_forgetful = message["role"] != "user" and (is_forgetful or bool(lost))
            floor = max([floor, *(piece.at + len(piece.text) for piece in by_turn[turn] if piece.at is not None)])
        return spans

    def _needed(self, pieces: Iterable[Piece], messages: Sequence[Message], turn: float) -> list[Piece]:
        """Leave out what a template may drop on purpose from replies before `turn`: reasoning, and notes on calls."""

        def is_optional(piece: Piece) -> bool:
            is_note = piece.kind == "text" and "tool_calls" in messages[piece.turn] and self.dialect.has_text_with_calls
            return piece.turn < turn and piece.problem == "leaves out" and (piece.kind == "reasoning" or is_note)

        return [piece for piece in pieces if not is_optional(piece)]

    def _require(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if piece.at is None:
                advice = "Set policy.chat_template to one that writes it, or change the row"
                has_no_place = piece.kind == "tool call" and not self.dialect.has_calls
                lack = "has no place for tool calls, and " if has_no_place else ""
                raise DataError(f"{self.name} {lack}{piece.problem} {piece.describe()}. {advice}")

    def _trace(self, messages: Sequence[Message], tools: Any, **options: bool) -> Trace:
        if tools and not self.dialect.has_tools:
            _warn_of_hidden_tools(self.name)
        try:
            return trace(messages, lambda given: self.dialect.render(given, tools=tools, **options))
        except DataError as error:
            raise DataError(f"{self.name} cannot write {self._suspect(messages)}: {error}") from error

    def _suspect(self, messages: Sequence[Message]) -> str:
        """Name what a conversation has that the template cannot do."""
        dialect, roles = self.dialect, {message["role"] for message in messages}
        calls = max(len(message.get("tool_calls", ())) for message in messages)
        if calls and not dialect.has_calls:
            return "tool calls"
        if calls > 1 and not dialect.has_parallel_calls:
            return "several tool calls in one message"
        if "tool" in roles and not dialect.shows([ASK, dialect.before_result, TOOL], RESULT):
            return "a tool's result"
        if "system" in roles and not dialect.shows([{"role": "system", "content": THOUGHT}, ASK], THOUGHT):
            return "a system message"
        return "this conversation"

    def _without_stops(self, messages: Sequence[Message]) -> list[Message]:
        """Take the stop token off a reply that was saved with it. The template adds its own."""
        cleaned = list(messages)
        for turn, message in enumerate(messages):
            text = message["content"].rstrip() if message["role"] == "assistant" else ""
            if stop := next((token for token in self.borders.stops if text.endswith(token)), None):
                cleaned[turn] = {**message, "content": text.removesuffix(stop)}
        return cleaned


@cache
def _warn_of_hidden_tools(name: str) -> None:
    LOGGER.warning("The model never sees `tools`, since %s leaves them out. See policy.chat_template.", name)


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the longest common prefix."""
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))
