"""The driver that gives each episode its next turn as soon as it is ready."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

from keelrl import Completion, DataError, KeelError
from keelrl_train.deadlines import interruptible
from keelrl_train.rollout.calls import Caller, ConcurrentCaller
from keelrl_train.rollout.drivers import Submit
from keelrl_train.rollout.play import Play
from keelrl_train.user_code import event_loop, timed_out

T = TypeVar("T")

GRACE_SECONDS = 5.0
"""How long a cancelled call may take to end."""

# `submit` may wait for a refit, so it is kept off the event loop, and off the pool that the user's code can fill.
_SUBMITTING = ThreadPoolExecutor(1, thread_name_prefix="keelrl-submit")


class ConcurrentEpisodes:
    """Episodes on their own clocks, as tasks of the event loop that all of the user's async code shares."""

    def __init__(self, seconds: float | None, threads: int | None) -> None:
        self._seconds = seconds
        self._threads: AbstractAsyncContextManager[Any] = asyncio.Semaphore(threads) if threads else nullcontext()
        self._open: dict[Future[Any], ConcurrentCaller] = {}
        self._tasks: set[asyncio.Future[Any]] = set()
        self._one_has_ended = threading.Event()

    def start(self, play: Play, submit: Submit) -> Future[None]:
        return self._start(partial(_play, play, submit))

    def call(self, work: Callable[[Caller], Awaitable[T]]) -> T:
        """Return the result of calling the user's code as an episode would."""
        ended = self._start(work)
        self.wait_until(ended.done)
        return ended.result()

    def wait_until(self, is_enough: Callable[[], bool]) -> None:
        """Return once `is_enough`, or raise the error of any episode, whether or not it is waited for."""
        while True:
            self._one_has_ended.clear()
            enough = is_enough()
            for ended in [future for future in self._open if future.done()]:
                del self._open[ended]
                ended.result()
            if enough:
                return
            self._require_deadlines()
            interruptible(partial(self._one_has_ended.wait, 1.0))

    def cancel(self) -> None:
        """End the open episodes, and give their environments a moment to close."""
        unfinished, self._open = self._open, {}
        if unfinished:
            event_loop().call_soon_threadsafe(lambda: [task.cancel() for task in self._tasks])
            wait(unfinished, GRACE_SECONDS)

    def _start(self, work: Callable[[Caller], Awaitable[T]]) -> Future[T]:
        ended: Future[T] = Future()
        call = self._open[ended] = ConcurrentCaller(self._seconds, self._threads)

        def end(task: asyncio.Future[T]) -> None:
            self._tasks.discard(task)
            call.close()
            if error := KeelError("The episode was cancelled.") if task.cancelled() else task.exception():
                ended.set_exception(error)
            else:
                ended.set_result(task.result())
            self._one_has_ended.set()

        def begin() -> None:
            task = asyncio.ensure_future(work(call))
            self._tasks.add(task)
            task.add_done_callback(end)

        event_loop().call_soon_threadsafe(begin)
        return ended

    def _require_deadlines(self) -> None:
        for who, deadline in [call.running for call in self._open.values()]:
            if time.monotonic() > deadline + GRACE_SECONDS:
                self.cancel()
                event_loop(anew=True)
                advice = "It could not be cancelled: async code blocks the event loop, or ignores CancelledError."
                raise DataError(f"{timed_out(who, self._seconds or 0)} {advice}")


async def _play(play: Play, submit: Submit, call: Caller) -> None:
    async with call.closing(play.close):
        await play.run(partial(_sample, submit), call)


async def _sample(submit: Submit, ids: Sequence[int], seed: int) -> Completion:
    """Wait for a reply. Cancelling this frees the request's place in the batch."""
    submitting = _SUBMITTING.submit(submit, list(ids), seed)
    try:
        request = await asyncio.wrap_future(submitting)
    except asyncio.CancelledError:
        submitting.add_done_callback(lambda late: late.cancelled() or late.exception() or late.result().cancel())
        raise
    return await asyncio.wrap_future(request)
