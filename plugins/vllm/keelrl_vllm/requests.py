"""Requests on their way through a vLLM engine."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from keelrl.toolkit.generation import Progress, Response, SequenceState, Submission
from keelrl_vllm.compat import Temperature


class Requests:
    """Stops are judged here, so that they mean what they do to any generator.

    The temperature is the model's and not a request's, so a request at another waits until those before it have ended.
    """

    def __init__(self, engine: Any, temperature: Temperature, decode: Callable[[list[int]], str] | None) -> None:
        self._engine, self._temperature, self._decode = engine, temperature, decode
        self._open: dict[int, SequenceState] = {}
        self._waiting: list[SequenceState] = []
        self._running: dict[str, SequenceState] = {}
        self._added = 0

    def generate(self, submissions: Sequence[Submission]) -> list[Response]:
        """Run a batch to its end, while open requests wait."""
        sequences = [self._accept(submission) for submission in submissions]
        if any(sequence.news.refusal for sequence in sequences):
            return [sequence.news for sequence in sequences]
        self.suspend()
        set_aside, self._waiting = self._waiting, sequences
        try:
            self._run(math.inf)
        finally:  # After Ctrl-C, what is left must not turn up in the next call.
            self.suspend()
            self._waiting = set_aside
        return [sequence.news for sequence in sequences]

    def advance(self, arrived: Mapping[int, Submission], cancelled: Collection[int], steps: int) -> Progress:
        for number, submission in arrived.items():
            self._open[number] = self._accept(submission)
            self._waiting.append(self._open[number])
        for number in self._open.keys() & cancelled:
            self._open.pop(number).news.finished = True
        self._abort([name for name, sequence in self._running.items() if sequence.finished])
        started = time.perf_counter()
        taken = self._run(steps)
        return Progress.of(self._open, taken, time.perf_counter() - started)

    def suspend(self) -> None:
        """Take every request out of vLLM, which can then drop its cache. Each goes on later from the tokens it has."""
        self._waiting = [*self._running.values(), *self._waiting]
        self._abort(list(self._running))

    def _accept(self, submission: Submission) -> SequenceState:
        sequence = SequenceState(submission, self._decode)
        tokens, room = sequence.length + sequence.remaining, self._engine.model_config.max_model_len
        if tokens > room and not sequence.finished:  # vLLM would end the row early, as if the job had asked for that.
            sequence.refuse(
                f"A row may reach {tokens} tokens, but vLLM's cache has room for {room}. Lower "
                "max_total_sequence_length, or raise vllm.gpu_memory_utilization or vllm.tensor_parallel_size."
            )
        return sequence

    def _run(self, steps: float) -> int:
        taken = 0
        while self._admit() and taken < steps:
            taken += 1
            for output in self._engine.step():
                if output.request_id in self._running:
                    self._read(output)
        return taken

    def _admit(self) -> bool:
        waiting, count = [sequence for sequence in self._waiting if not sequence.finished], 0
        for sequence in waiting:
            if self._running and sequence.options.temperature != self._temperature.value:
                break
            self._temperature.value = sequence.options.temperature
            self._added, count = self._added + 1, count + 1
            self._engine.add_request(str(self._added), tokens_input(sequence.ids().tolist()), _params(sequence))
            self._running[str(self._added)] = sequence
        self._waiting = waiting[count:]
        return bool(self._running)

    def _read(self, output: Any) -> None:
        sequence, news = self._running[output.request_id], output.outputs[0]
        if not sequence.tokens:
            sequence.news.cached_tokens = output.num_cached_tokens or 0
        for token, logprobs in zip(news.token_ids, news.logprobs or (), strict=True):
            best = Counter({id_: each.logprob for id_, each in logprobs.items()})
            if not sequence.finished:
                sequence.append(token, best[token], dict(best.most_common(sequence.submission.top_logprobs)))
        if output.finished:
            sequence.news.finished = True
            del self._running[output.request_id]
        elif sequence.finished:
            self._abort([output.request_id])

    def _abort(self, names: list[str]) -> None:
        if names:
            self._engine.abort_request(names)
        for name in names:
            del self._running[name]


def _params(sequence: SequenceState) -> Any:
    options, sampled = sequence.options, len(sequence.tokens)
    return SamplingParams(
        temperature=0.0 if sequence.submission.greedy else 1.0,  # The logits have been divided already.
        top_k=options.top_k or 0,
        top_p=options.top_p,
        # A request that goes on must not repeat its first draws, nor take those of the next seed.
        seed=(sequence.request.seed + sampled * 0x9E3779B97F4A7C15) % 2**63,
        max_tokens=sequence.remaining,
        min_tokens=min(max(options.min_new_tokens - sampled, 0), sequence.remaining),
        stop_token_ids=list(options.stop_token_ids or ()),
        ignore_eos=True,
        logprobs=sequence.submission.top_logprobs,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
