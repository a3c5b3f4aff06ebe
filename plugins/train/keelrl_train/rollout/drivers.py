"""Decide when episodes take their turns: all together in one batch, or each as soon as it is ready."""

import asyncio
import time
import types
from collections.abc import Callable, Collection, Coroutine, Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import attrs
import torch

from keelrl import BatchedDataDict, Completion, DataError, KeelError, Policy
from keelrl_train.deadlines import interruptible
from keelrl_train.rollout.calls import Caller, ConcurrentCaller
from keelrl_train.timing import Stopwatch
from keelrl_train.user_code import event_loop, timed_out

Generate = Callable[[Mapping[str, Any]], Mapping[str, Any]]
Submit = Callable[..., Future[Completion]]
T = TypeVar("T")

GRACE_SECONDS = 5.0
"""How long a cancelled call may take to end."""


@attrs.frozen
class Sampler:
    """A policy's `generate` and `submit`, with the keywords that every request shares."""

    generate: Generate
    submit: Submit

    @classmethod
    def of(cls, policy: Policy, **keywords: Any) -> Self:
        return cls(partial(policy.generate, **keywords), partial(policy.submit, **keywords))


class Sample(Protocol):
    async def __call__(self, ids: Sequence[int], seed: int, /) -> Completion: ...


class Playable(Protocol):
    """An episode to be played. `close` is called whatever became of `run`."""

    async def run(self, sample: Sample, call: Caller) -> None: ...

    async def close(self, call: Caller) -> None: ...


def at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of a coroutine that never suspends, as one does that awaits only a plain `Caller`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("The coroutine waits for something.")


def play_in_lockstep(plays: Sequence[Playable], generate: Generate, call: Caller, clock: Stopwatch) -> None:
    """Sample each turn of all episodes as one batch, and call their code in order, in this thread.

    The coroutines are stepped by hand: with no event loop running, a plain environment may start one of its own.
    """
    running = [play.run(_next_batch, call) for play in plays]
    replies: Sequence[Completion | None] = [None] * len(running)
    try:
        while running:
            with clock.phase("reward"):
                requests = [_advance(episode, reply) for episode, reply in zip(running, replies, strict=True)]
            running = [episode for episode, request in zip(running, requests, strict=True) if request]
            with clock.phase("generate"):
                replies = _generate(generate, list(filter(None, requests))) if running else []
    except BaseException:
        for episode in running:
            episode.close()
        with suppress(KeelError):  # The first error is the one to report.
            _close(plays, call)
        raise
    _close(plays, call)


@types.coroutine
def _suspend(request: tuple[Sequence[int], int]) -> Generator[Any, Completion, Completion]:
    return (yield request)


async def _next_batch(ids: Sequence[int], seed: int) -> Completion:
    return await _suspend((ids, seed))


def _advance(episode: Coroutine[Any, Any, None], reply: Completion | None) -> Any:
    """Run an episode up to its next request, or to its end and None."""
    with suppress(StopIteration):
        return episode.send(reply)


def _generate(generate: Generate, requests: Sequence[tuple[Sequence[int], int]]) -> list[Completion]:
    batch: BatchedDataDict[Any] = BatchedDataDict.from_sequences(ids for ids, _ in requests)
    batch["seeds"] = torch.tensor([seed for _, seed in requests])
    output, replies = interruptible(partial(generate, batch)), []
    for row, (ids, _) in enumerate(requests):
        reply = slice(len(ids), int(output["unpadded_sequence_lengths"][row]))
        tokens, logprobs = output["output_ids"][row, reply].tolist(), output["logprobs"][row, reply].tolist()
        replies.append(Completion(token_ids=tokens, logprobs=logprobs, truncated=bool(output["truncated"][row])))
    return replies


def _close(plays: Sequence[Playable], call: Caller) -> None:
    errors = []
    for play in reversed(plays):
        try:
            at_once(play.close(call))
        except KeelError as error:
            errors.append(error)
    if errors:
        raise errors[0]


@attrs.frozen
class Submitter:
    """A `Sample` that waits without holding up other episodes. Cancelling it frees the request's place."""

    submit: Submit

    async def __call__(self, ids: Sequence[int], seed: int) -> Completion:
        # `submit` may wait for a refit, which must not look like a call that is past its deadline.
        submitting = asyncio.ensure_future(asyncio.to_thread(self.submit, list(ids), seed))
        try:
            request = await asyncio.shield(submitting)
        except asyncio.CancelledError:
            submitting.add_done_callback(lambda late: late.exception() or late.result().cancel())
            raise
        return await asyncio.wrap_future(request)


class ConcurrentEpisodes:
    """Episodes on their own clocks, as tasks of the event loop that all of the user's async code shares."""

    def __init__(self, seconds: float | None, threads: int | None) -> None:
        self._seconds = seconds
        self._threads: AbstractAsyncContextManager[Any] = asyncio.Semaphore(threads) if threads else nullcontext()
        self._open: dict[Future[None], ConcurrentCaller] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, play: Playable, submit: Submit) -> Future[None]:
        ended: Future[None] = Future()
        call = self._open[ended] = ConcurrentCaller(self._seconds, self._threads)

        def begin() -> None:
            task = asyncio.create_task(_play(play, Submitter(submit), call))
            self._tasks.add(task)
            task.add_done_callback(partial(self._end, ended))

        event_loop().call_soon_threadsafe(begin)
        return ended

    def wait_until(self, is_enough: Callable[[], bool]) -> None:
        """Return once `is_enough`, or raise the error of any episode, whether or not it is waited for."""
        while True:
            enough = is_enough()
            for ended in [future for future in self._open if future.done()]:
                del self._open[ended]
                ended.result()
            if enough:
                return
            self._require_deadlines(list(self._open.values()))
            interruptible(partial(wait, self._open, 1.0, FIRST_COMPLETED))

    def cancel(self) -> None:
        """End the open episodes, and give their environments a moment to close."""
        unfinished, self._open = self._open, {}
        if unfinished:
            event_loop().call_soon_threadsafe(lambda: [task.cancel() for task in self._tasks])
            wait(unfinished, GRACE_SECONDS)

    def _end(self, ended: Future[None], task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            ended.set_exception(error)
        else:
            ended.set_result(None)

    def _require_deadlines(self, callers: Collection[ConcurrentCaller]) -> None:
        for who, deadline in (caller.running for caller in callers):
            if time.monotonic() > deadline + GRACE_SECONDS:
                self.cancel()
                event_loop(anew=True)
                advice = "It could not be cancelled: async code blocks the event loop, or ignores CancelledError."
                raise DataError(f"{timed_out(who, self._seconds or 0)} {advice}")


async def _play(play: Playable, sample: Sample, call: ConcurrentCaller) -> None:
    try:
        await play.run(sample, call)
    except BaseException:
        with suppress(KeelError):
            await play.close(call)
        raise
    else:
        await play.close(call)
    finally:
        call.close()
