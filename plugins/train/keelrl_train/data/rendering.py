"""Text and conversations to tokens, with a mask over what the model is to say. Works with any chat template."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from keelrl import DataError, ModelError
from keelrl.toolkit.hf import Pretrained
from keelrl_train.config.sections import DataConfig
from keelrl_train.user_code import blamed

Message = Mapping[str, Any]
Text = str | Sequence[Message]
Tools = Sequence[Any] | str | None
"""Schemas for the chat template, or the JSON text of a list of them."""

# Stands in for a reply, to see what a template writes around one.
_MARK = "\ue000reply\ue000"
_MARKED_REPLY = {"role": "assistant", "content": _MARK}


@attrs.frozen
class Tokens:
    """One row, and which of its tokens a loss scores."""

    ids: list[int]
    scored: list[bool]

    @classmethod
    def scored_from(cls, start: int, ids: list[int]) -> "Tokens":
        return cls(ids, [position >= max(start, 1) for position in range(len(ids))])


class Renderer:
    """A tokenizer with the run's settings for chat."""

    def __init__(self, tokenizer: Any, config: DataConfig, vocab_size: int, stop_ids: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.config = config
        self.stop_ids: frozenset[int] = frozenset({*stop_ids, tokenizer.eos_token_id} - {None})
        bos = tokenizer.bos_token_id
        self._start: list[int] = [bos] if tokenizer.encode("a")[:1] == [bos] else []
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special_tokens: set[str] = {*added, *tokenizer.all_special_tokens}

    @classmethod
    def of(cls, pretrained: Pretrained, config: DataConfig) -> "Renderer":
        tokenizer = pretrained.load_tokenizer()
        if tokenizer is None:
            raise ModelError(f"{pretrained.name} has no tokenizer, and training on text needs one.")
        return cls(tokenizer, config, pretrained.vocab_size, pretrained.eos_token_ids)

    def for_row(self, row: Mapping[str, Any]) -> "Renderer":
        """Return a renderer that also gives the template the row's `chat_template_kwargs`."""
        variables = {**self.config.chat_template_kwargs, **(row.get("chat_template_kwargs") or {})}
        renderer = copy.copy(self)
        renderer.config = attrs.evolve(self.config, chat_template_kwargs=variables)
        return renderer

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"the text holds half of a surrogate pair, {text[error.start]!a}") from None
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if max(ids, default=0) >= self.vocab_size:
            raise DataError(f"the tokenizer gives id {max(ids)}, outside the model's vocabulary of {self.vocab_size}")
        return ids

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False))

    def raw(self, ids: Sequence[int]) -> str:
        """Decode a reply with its markers, such as those of a tool call, but without the token that ended it."""
        return self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids, keep_special=True)

    def prepare(self, prompt: Any) -> Text:
        """Check a prompt, and apply `data.chat` and `data.system_prompt` to it."""
        if isinstance(prompt, str) and not self.config.chat:
            if self.config.system_prompt is not None:
                raise DataError("data.system_prompt needs chat messages: set data.chat=true for string prompts")
            return prompt
        messages = as_messages(prompt, "user")
        if self.config.system_prompt is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.config.system_prompt}, *messages]

    def prompt(self, prompt: Text, tools: Tools = None) -> list[int]:
        """Tokenize a prepared prompt for the model to continue. A last message of the assistant is left open."""
        if isinstance(prompt, str):
            ids = self._plain(prompt)
        else:
            ending = "continue_final_message" if prompt[-1]["role"] == "assistant" else "add_generation_prompt"
            ids = self.encode(self._render(prompt, tools, **{ending: True}))
        if not ids:
            raise DataError("the prompt is empty")
        return ids

    def completed(self, prompt: Text, completion: Any, tools: Tools = None) -> Tokens:
        """Tokenize a prepared prompt with its completion, which is scored together with the token that ends it."""
        if not isinstance(prompt, str):
            return self.conversation([*prompt, *as_messages(completion, "assistant")], tools, len(prompt))
        if not isinstance(completion, str):
            raise DataError("the prompt is a string but its completion is not: set data.chat=true")
        start, ids = self._plain(prompt), self._plain(prompt + completion)
        if ids[: len(start)] != start:  # A token spans the border, but the model will be given the prompt's own.
            ids = start + self.encode(completion)
        eos = self.tokenizer.eos_token_id
        return Tokens.scored_from(len(start), ids if eos is None or ids[-1:] == [eos] else [*ids, eos])

    def conversation(self, messages: Sequence[Message], tools: Tools = None, first_scored: int = 0) -> Tokens:
        """Tokenize a whole conversation, scoring the assistant's messages from number `first_scored` on."""
        text = self._render(messages, tools)
        ids = self.encode(text)
        scored = [False] * len(ids)
        for turn in range(max(first_scored, 1), len(messages)):
            if messages[turn]["role"] == "assistant":
                span = self._reply_span(messages, turn, text, tools)
                start, end = (shared_length(ids, self.encode(text[:offset])) for offset in span)
                scored[start:end] = [True] * (end - start)
        return Tokens(ids, scored)

    def bridge(
        self, history: Text, last_token: int, observation: Text, tools: Tools = None, reply: Message | None = None
    ) -> list[int]:
        """Return the tokens between a sampled reply to `history` and the next reply. The reply is never rendered."""
        if isinstance(observation, str):
            return self.encode(observation)
        if isinstance(history, str):
            raise DataError("An environment's observation can be messages only if its prompt is.")
        messages = [*history, _MARKED_REPLY, *as_messages(observation, "user")]
        ids = self.encode(_around_mark(self._render(messages, tools, add_generation_prompt=True))[1])
        already_closed = ids[:1] == [last_token] and self.decode(ids[:1], keep_special=True) in self._special_tokens
        return ids[1:] if already_closed else ids

    def _reply_span(self, messages: Sequence[Message], turn: int, text: str, tools: Tools) -> tuple[int, int]:
        # Rendering only the first turns would not do: templates may write a turn differently once others follow.
        head, tail = _around_mark(self._render([*messages[:turn], _MARKED_REPLY, *messages[turn + 1 :]], tools))
        opening = self._render(messages[:turn], tools, add_generation_prompt=True)
        opens_the_reply = text.startswith(opening) and opening != self._render(messages[:turn], tools)
        start = len(opening) if opens_the_reply else shared_length(head, text)
        end = len(text) - shared_length(tail[::-1], text[start:][::-1])
        closing = _around_mark(self._render([*messages[:turn], _MARKED_REPLY], tools))[1]
        closing = closing[: shared_length(closing, text[end:])]
        stops = [closing.index(token) + len(token) for token in self._special_tokens if token in closing]
        return start, end + min(stops, default=len(closing))

    def _render(self, messages: Sequence[Message], tools: Tools, **options: bool) -> str:
        if not self.tokenizer.chat_template:
            raise DataError("the model's tokenizer has no chat template, so prompts must be plain strings")
        options, tools = {**self.config.chat_template_kwargs, **options}, _parsed(tools)
        with blamed("the chat template"):
            return str(self.tokenizer.apply_chat_template(list(messages), tools=tools, tokenize=False, **options))

    def _plain(self, text: str) -> list[int]:
        ids = self.encode(text)
        return ids if ids[:1] == self._start else self._start + ids


def as_messages(value: Any, role: str) -> list[Message]:
    """Return checked chat messages. A string becomes one message from `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not (isinstance(value, list | tuple) and value and all(map(_is_message, value))):
        raise DataError(f"expected a string, or a list of messages with `role` and `content`, not {value!r:.80}")
    # Parquet gives every message every key, and templates test for a key's presence.
    return [{"content": ""} | {key: item for key, item in message.items() if item is not None} for message in value]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the longest common prefix."""
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def _parsed(tools: Tools) -> Tools:
    try:
        return json.loads(tools.strip() or "null") if isinstance(tools, str) else tools
    except (ValueError, RecursionError) as error:
        raise DataError(f"`tools` is text, but not JSON: {error}") from None


def _around_mark(text: str) -> tuple[str, str]:
    head, mark, tail = text.rpartition(_MARK)
    if not mark:
        raise DataError("the chat template does not write the content of an assistant's message")
    return head, tail
