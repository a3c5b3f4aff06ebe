"""The result of one request, and the future that waits for it."""

from collections.abc import Callable
from concurrent.futures import Future

import attrs


@attrs.define
class Completion:
    """The response to a request, or its newest tokens. The prompt is not part of it."""

    token_ids: list[int] = attrs.field(factory=list)
    """With the token that stopped it."""
    logprobs: list[float] = attrs.field(factory=list)
    """For each token, as `get_logprobs` defines them."""
    top_logprobs: list[dict[int, float]] = attrs.field(factory=list)
    """For each token, the likeliest ids in its place with their logprobs, best first. Empty unless asked for."""
    truncated: bool = False
    """Whether a length limit ended it."""
    cached_tokens: int = 0
    """How many tokens of the prompt had been computed for another request."""
    weights_versions: list[int] = attrs.field(factory=list)
    """For each token, the `weights_version` that sampled it."""


OnTokens = Callable[[Completion], object]


@attrs.define(eq=False)
class PendingCompletion:
    """Its future never counts as running, so that it can be cancelled up to the last token."""

    on_tokens: OnTokens | None
    future: Future[Completion] = attrs.field(factory=Future)
    whole: Completion = attrs.field(factory=Completion)
    _closed: bool = False

    def add(self, piece: Completion, last: bool) -> None:
        whole = self.whole
        whole.token_ids += piece.token_ids
        whole.logprobs += piece.logprobs
        whole.top_logprobs += piece.top_logprobs
        whole.weights_versions += piece.weights_versions
        whole.truncated, whole.cached_tokens = piece.truncated, piece.cached_tokens
        try:
            if self.on_tokens is not None and piece.token_ids and not self.future.done():
                self.on_tokens(piece)
        except Exception as error:
            self.close(error)
        if last:
            self.close()

    def close(self, error: BaseException | None = None) -> None:
        """Give the future its outcome, or wake those who `wait` for a cancelled one. Only the first call counts."""
        closed, self._closed = self._closed, True
        if closed or not self.future.set_running_or_notify_cancel():
            return
        if error is None:
            self.future.set_result(self.whole)
        else:
            self.future.set_exception(error)
