"""Run the user's functions against a deadline, in this thread or in others."""

import asyncio
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

_starting_the_loop = threading.Lock()


class DeadlineMissed(BaseException):
    """Not an `Exception`, so that it passes through a reward's own `except Exception`."""


def start(function: Callable[[], Any]) -> Future[Any]:
    """Call `function` in a thread that never keeps the process alive, as a pool's would when a reward hangs."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(_awaited(function()))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="keelrl-reward", daemon=True).start()
    return future


def call_here(function: Callable[[], Any], seconds: float) -> Any:
    """Call `function` in this thread. Only the main thread can be interrupted, so only there does the deadline hold."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    with _interrupt_after(seconds) if in_main_thread else nullcontext():
        return _awaited(function())


@contextmanager
def _interrupt_after(seconds: float) -> Iterator[None]:
    def interrupt(*_arguments: object) -> None:
        raise DeadlineMissed

    # Not SIGALRM, which math-verify and many graders set for themselves.
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, previous)


def _awaited(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    with _starting_the_loop:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(result, loop).result()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    # One loop for all steps, since an async client is bound to the loop that first used it.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="keelrl-async-rewards", daemon=True).start()
    return loop
