"""Let the sampler run until its steps only repeat, and count what one of them costs."""

from collections.abc import Sequence, Sized
from typing import Any

import attrs
from torch import Tensor

from keelrl.toolkit.generation import TreeDecoder
from keelrl_simulate.gpu import state
from keelrl_simulate.gpu.tensor import reserve

COUNTED_STEPS = 8
"""As many as a GPU takes between two reads, so that their average holds one."""
_MOST_STEPS = 100


class Enough(Exception):
    """Ends a call that has shown what it was made for."""


@attrs.define
class DecodingWatch:
    new_tokens: int
    operators_per_token: int | None = None
    _steps: int = 0
    _counts: list[int] = attrs.field(factory=list)
    """The operators before each step, since the last one that had tokens of a prompt."""
    _growth: Tensor | None = None

    def attach(self, decoder: Any) -> None:
        if not isinstance(decoder, TreeDecoder):
            self._attach_to_plain(decoder)
            return
        run = decoder.next_logits

        def next_logits(tokens: Tensor, positions: Tensor, attention: Any, wanted: Tensor) -> Tensor:
            self._before_step(only_decodes=len(tokens) == len(wanted))
            return run(tokens, positions, attention, wanted)

        decoder.next_logits = next_logits

    def _attach_to_plain(self, decoder: Any) -> None:
        """A model's own cache grows with every token, so what it has yet to gain is reserved."""
        run_start, run_step = decoder.start, decoder.step

        def start(prompts: Sequence[Sized]) -> Any:
            self._growth = None
            self._counts.clear()
            logits = run_start(prompts)
            if size := getattr(decoder, "cache_bytes", None):
                lengths = [len(prompt) for prompt in prompts]
                self._growth = reserve(size(lengths, self.new_tokens) - size(lengths, COUNTED_STEPS), "KV cache")
            return logits

        def step(tokens: Tensor) -> Any:
            self._before_step(only_decodes=True)
            return run_step(tokens)

        decoder.start, decoder.step = start, step

    def _before_step(self, only_decodes: bool) -> None:
        self._steps += 1
        self._counts = [*self._counts, state.current.operators.total()] if only_decodes else []
        if len(self._counts) > COUNTED_STEPS + 2:  # The first may be a trial pass, or a prompt of one token.
            self.operators_per_token = (self._counts[-1] - self._counts[-1 - COUNTED_STEPS]) // COUNTED_STEPS
        if self.operators_per_token is not None or self._steps > _MOST_STEPS:
            state.current.ledger.label_the_rest("KV cache")
            self._growth = None
            raise Enough
