"""Text to tokens and back, so that joining pieces adds and loses nothing with any kind of tokenizer."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from keelrl import DataError
from keelrl_train.data.chat.template import TextRow, shared_length

_CHUNK = 1 << 16


@attrs.frozen
class Tokens:
    """One row, and which of its tokens a loss scores."""

    ids: list[int]
    scored: list[bool]
    earlier: tuple["Tokens", ...] = ()
    """Rows for those earlier replies of the conversation that this row does not hold as the model wrote them."""

    @classmethod
    def scored_from(cls, start: int, ids: list[int]) -> "Tokens":
        return cls(ids, [position >= max(start, 1) for position in range(len(ids))])

    @property
    def rows(self) -> tuple["Tokens", ...]:
        return (*self.earlier, self)


class Codec:
    """A tokenizer, checked against the vocabulary of its model."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        bos = tokenizer.bos_token_id
        self._start: list[int] = [bos] if tokenizer.encode("a")[:1] == [bos] else []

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

    def opening(self, text: str) -> list[int]:
        """Tokenize plain text that begins a row, with one BOS if the tokenizer adds any."""
        ids = self.encode(text)
        return ids if ids[:1] == self._start else self._start + ids

    def continuation(self, text: str) -> list[int]:
        """Tokenize text that follows other tokens. SentencePiece would take it for a start, and add a space."""
        word, attempts = self.encode("a"), []
        for lead in ("", "\n", "0", "a"):
            head, ids = self.encode(lead), self.encode(lead + text)
            if ids[: len(head)] == head:
                attempts.append(ids[len(head) :])
                if self.decode(word + attempts[-1], True) == self.decode(word, True) + text:
                    return attempts[-1]
        return attempts[:2][-1]  # The tokenizer normalizes this text, so no spelling of it is exact.

    def masked(self, row: TextRow) -> Tokens:
        """Tokenize a row whole, and score its replies. A token that is partly a reply's belongs to it."""
        ids = self.encode(row.text)
        scored = [False] * len(ids)
        offset = index = 0  # Of the last stop token, after which tokens do not depend on what came before.
        for reply in row.replies:
            before, through = (self.encode(row.text[offset:end]) for end in (reply.start, reply.end))
            start, end = index + shared_length(through, before), index + len(through)
            if ids[index:end] != through:
                raise DataError(f"the tokenizer does not keep {row.text[reply.stop : reply.end]} as one token")
            scored[start:end] = [True] * (end - start)
            offset, index = reply.stop, end - 1
        return Tokens(ids, scored)

    def least_counts(self, text: str) -> Iterator[int]:
        """Yield rising lower bounds on the tokens of a long text, without the cost of tokenizing all of it."""
        count = 0
        for start in range(0, len(text) - _CHUNK, _CHUNK):
            count += len(self.encode(text[start : start + _CHUNK])) - 64  # A cut may split a token into many.
            yield count
