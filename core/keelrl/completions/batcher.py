"""`submit` for anything that has `generate`: what arrives during one call goes into the next."""

import inspect
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from keelrl.completions.result import Completion, OnTokens, PendingCompletion
from keelrl.data import BatchedDataDict
from keelrl.errors import ConfigError, DataError

Generate = Callable[..., tuple[Mapping[str, Any], int]]
"""Takes what `generate` takes. Returns its output, and the version of the weights that it came from."""


def checked_prompt(token_ids: Sequence[int], seed: int | None) -> NDArray[np.int64]:
    """Return a copy of a prompt, or say what is wrong with it or with its seed."""
    try:
        prompt = np.array([*map(operator.index, token_ids)], np.int64)
    except (TypeError, OverflowError):
        raise DataError(f"A prompt is one sequence of token ids, not {token_ids!r:.80}.") from None
    if not len(prompt):
        raise DataError("The prompt is empty, and needs at least one token.")
    if seed is not None and not (isinstance(seed, int | np.integer) and 0 <= seed < 2**63):
        raise DataError(f"A seed is a whole number from 0 to 2**63 - 1, not {seed!r:.80}.")
    return prompt


@attrs.frozen(eq=False)
class _Request:
    generate: Generate
    keywords: dict[str, Any]
    prompt: list[int]
    seed: int | None
    limit: int | None
    """A `max_new_tokens` that `generate` cannot take, so that the response is cut instead."""
    pending: PendingCompletion


class Batcher:
    """It has a thread only while requests are open, and no reference to its generator otherwise."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[_Request] = []
        self._serving = False

    def submit(
        self,
        generate: Generate,
        declared: Callable[..., Any],
        token_ids: Sequence[int],
        seed: int | None = None,
        *,
        top_logprobs: int = 0,
        on_tokens: OnTokens | None = None,
        **keywords: Any,
    ) -> Future[Completion]:
        """`declared` is the method that `generate` ends up in, whose signature says which overrides it takes."""
        prompt = checked_prompt(token_ids, seed).tolist()
        parameters = inspect.signature(declared).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        refused = [] if takes_any else [name for name in keywords if name not in ("greedy", *parameters)]
        limit = keywords.pop("max_new_tokens") if "max_new_tokens" in refused else None
        if refused := [name for name in refused if name in keywords] + ["top_logprobs"] * bool(top_logprobs):
            raise ConfigError(f"This generator samples as its config says, and cannot take {', '.join(refused)}.")
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            raise ConfigError(f"max_new_tokens must be a whole number above 0, not {limit!r:.80}.")
        request = _Request(generate, keywords, prompt, seed, limit, PendingCompletion(on_tokens))
        with self._lock:
            self._waiting.append(request)
            if not self._serving:
                self._serving = True
                threading.Thread(target=self._serve, name="keelrl-batcher", daemon=True).start()
        return request.pending.future

    def _serve(self) -> None:
        while requests := self._take():
            alike = defaultdict(list)
            for request in requests:
                if request.pending.future.cancelled():
                    request.pending.close()
                else:
                    alike[request.seed is None, repr(sorted(request.keywords.items()))].append(request)
            for batch in alike.values():
                _run(batch)

    def _take(self) -> list[_Request]:
        with self._lock:
            requests, self._waiting = self._waiting, []
            self._serving = bool(requests)
        return requests


def _run(batch: list[_Request]) -> None:
    try:
        data: BatchedDataDict[Any] = BatchedDataDict.from_sequences(each.prompt for each in batch)
        if batch[0].seed is not None:
            data["seeds"] = torch.tensor([each.seed for each in batch])
        output, version = batch[0].generate(data, **batch[0].keywords)
        for row, request in enumerate(batch):
            request.pending.add(_completion(request, output, row, version), last=True)
    except BaseException as error:
        for request in batch:
            if len(batch) > 1 and isinstance(error, DataError):  # One bad prompt must not fail its neighbours.
                _run([request])
            else:
                request.pending.close(error)


def _completion(request: _Request, output: Mapping[str, Any], row: int, version: int) -> Completion:
    generated = int(output["generation_lengths"][row])
    count = min(generated, request.limit or generated)
    response = slice(len(request.prompt), len(request.prompt) + count)
    return Completion(
        token_ids=output["output_ids"][row][response].tolist(),
        logprobs=output["logprobs"][row][response].tolist(),
        truncated=bool(output["truncated"][row]) or count < generated,
        weights_versions=[version] * count,
    )
