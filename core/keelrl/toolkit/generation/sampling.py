"""The sampling loop of every backend."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from keelrl import device
from keelrl.config import GenerationConfig
from keelrl.toolkit.generation.decoding import Decoder
from keelrl.toolkit.packing.planner import Row

Decode = Callable[[list[int]], str]

_BLOCK = 128


@attrs.frozen(eq=False)
class Request:
    """One row to continue. Its draws depend on its seed alone, not on the rows beside it or on the layout."""

    prompt: Row
    seed: int
    max_new_tokens: int


@attrs.define
class Response:
    tokens: list[int] = attrs.field(factory=list)
    logprobs: list[float] = attrs.field(factory=list)
    truncated: bool = True


class StopRule:
    """Says whether the newest token ends a response."""

    def __init__(self, options: GenerationConfig, decode: Decode | None) -> None:
        self._options, self._decode = options, decode
        self._ids = frozenset(options.stop_token_ids or ())
        # A token is at least one byte, so this many cover any stop string, with one before it for context.
        self._tail = max((len(string.encode()) for string in options.stop_strings), default=0) + 1

    def __call__(self, tokens: list[int]) -> bool:
        if len(tokens) < self._options.min_new_tokens:
            return False
        if tokens[-1] in self._ids:
            return True
        if not self._options.stop_strings or self._decode is None:
            return False
        now, before = self._decode(tokens[-self._tail :]), self._decode(tokens[-self._tail : -1])
        return any(now.count(string) > before.count(string) for string in self._options.stop_strings)


def sample(
    decoder: Decoder, requests: Sequence[Request], options: GenerationConfig, greedy: bool, decode: Decode | None = None
) -> list[Response]:
    """Continue every request, `options.batch_size` at a time."""
    responses = [Response() for _ in requests]
    pending = [pair for pair in zip(requests, responses, strict=True) if pair[0].max_new_tokens > 0]
    for start in range(0, len(pending), options.batch_size):
        _sample_batch(decoder, pending[start : start + options.batch_size], options, greedy, StopRule(options, decode))
    return responses


def _sample_batch(
    decoder: Decoder, live: list[tuple[Request, Response]], options: GenerationConfig, greedy: bool, stops: StopRule
) -> None:
    logits = decoder.start([request.prompt for request, _ in live])
    longest = max(request.max_new_tokens for request, _ in live)
    draws = np.stack([np.random.default_rng(request.seed).random(longest, np.float32) for request, _ in live])
    uniforms = torch.from_numpy(draws).to(logits.device)
    stop_ids = torch.tensor(options.stop_token_ids or (), dtype=torch.long, device=logits.device)
    unread: list[tuple[Tensor, Tensor]] = []
    next_limit = min(request.max_new_tokens for request, _ in live)

    for step in range(longest):
        logprobs = (logits if options.temperature == 1 else logits / options.temperature).log_softmax(-1)
        if step < options.min_new_tokens:
            logprobs.index_fill_(1, stop_ids, -torch.inf)
        tokens = logprobs.argmax(-1) if greedy else _draw(_truncate(logprobs, options), uniforms[:, step])
        unread.append((tokens, logprobs.gather(1, tokens[:, None])[:, 0]))

        if len(unread) == device.decode_steps_between_syncs() or step + 1 == next_limit:
            kept = _fill_gaps(_read_back(unread, live, stops))
            unread.clear()
            if not kept:
                return
            if len(kept) < len(live):
                decoder.keep(kept)
                live, tokens, uniforms = [live[row] for row in kept], tokens[kept], uniforms[kept]
                next_limit = min(request.max_new_tokens for request, _ in live)
        logits = decoder.step(tokens)


def _truncate(logprobs: Tensor, options: GenerationConfig) -> Tensor:
    """Return the probabilities that are left after top-k and then top-p."""
    if options.top_k is not None and options.top_k < logprobs.shape[1]:
        logprobs = logprobs.masked_fill(logprobs < logprobs.topk(options.top_k).values[:, -1:], -torch.inf)
    probabilities = logprobs.softmax(-1)
    if options.top_p < 1:
        ranked, order = probabilities.sort(descending=True, stable=True)
        probabilities.scatter_(1, order, ranked * (ranked.cumsum(-1) - ranked < options.top_p))
    return probabilities


def _draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Find a block of tokens and then a token in it, since a running sum over a whole vocabulary is slow."""
    size = probabilities.shape[1]
    blocks = (pad(probabilities, (0, -size % _BLOCK)) if size % _BLOCK else probabilities).view(
        len(uniforms), -1, _BLOCK
    )
    ends = blocks.sum(-1).cumsum(-1)
    points = uniforms[:, None] * ends[:, -1:]
    block = _first_past(ends, points)
    within = blocks.take_along_dim(block[:, :, None], 1)[:, 0].cumsum(-1)
    offset = _first_past(within, points - pad(ends, (1, 0)).gather(1, block))
    return (block * _BLOCK + offset)[:, 0].clamp(max=size - 1)


def _first_past(cumulative: Tensor, points: Tensor) -> Tensor:
    total = cumulative[:, -1:]
    # Rounding must not carry a point up to the total, past the last entry that has any probability.
    points = torch.minimum(points, total.nextafter(torch.zeros_like(total)))
    return torch.searchsorted(cumulative, points, right=True).clamp(max=cumulative.shape[1] - 1)


def _read_back(
    unread: list[tuple[Tensor, Tensor]], live: list[tuple[Request, Response]], stops: StopRule
) -> list[bool]:
    """Add the newest tokens to their responses, up to any stop. Say which rows go on."""
    tokens, logprobs = (torch.stack(parts, 1).tolist() for parts in zip(*unread, strict=True))
    for row, (_, response) in enumerate(live):
        for token, logprob in zip(tokens[row], logprobs[row], strict=True):
            response.tokens.append(token)
            response.logprobs.append(logprob)
            if stops(response.tokens):
                response.truncated = False
                break
    return [response.truncated and len(response.tokens) < request.max_new_tokens for request, response in live]


def _fill_gaps(goes_on: list[bool]) -> list[int]:
    """List the rows that go on, with the last ones in the places of those that ended, so that few caches move."""
    count = sum(goes_on)
    spare = [row for row in range(count, len(goes_on)) if goes_on[row]]
    return [row if goes_on[row] else spare.pop() for row in range(count)]
