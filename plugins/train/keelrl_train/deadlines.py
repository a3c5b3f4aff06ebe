"""Break off a call that is past its deadline, or that keeps a stopping run from saving."""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn, TypeVar

import attrs

from keelrl import KeelError
from keelrl.toolkit.threads import start_thread

T = TypeVar("T")

TICK_SECONDS = 0.1
_TICK = signal.SIGVTALRM  # Not SIGALRM, which math-verify and many graders set for themselves.


@attrs.define
class Stop:
    """A run's wish to end: from the moment `at`, whatever may be broken off raises `error()`."""

    at: float = math.inf
    error: Callable[[], KeelError] = KeelError

    def check(self) -> None:
        if time.monotonic() >= self.at:
            raise self.error()


STOP = Stop()
"""One for the process, as signals are."""


class DeadlineMissed(BaseException):
    """Not an `Exception`, so that it passes through the callee's `except Exception`."""


class _BreakOff(DeadlineMissed):
    def __del__(self) -> None:
        # A bare `except:` has swallowed it. A signal would only land in that `try` again, but the next line is outside.
        for frame in _callee_frames(sys._getframe().f_back):
            frame.f_trace = _break_off
            sys.settrace(lambda *_: None)


def interruptible(function: Callable[[], T], seconds: float = math.inf) -> T:
    """Call what may be broken off at any point: after `seconds`, with `DeadlineMissed`, or by `STOP`.

    Signals reach only the main thread. From another, a call with a deadline gets a thread that can be left behind.
    """
    STOP.check()
    if threading.current_thread() is not threading.main_thread():
        return function() if seconds == math.inf else _in_thread(function, seconds)
    deadline, tracer, broken_off = time.monotonic() + seconds, sys.gettrace(), False

    def is_overdue() -> bool:
        return time.monotonic() >= min(deadline, STOP.at)

    def on_tick(_number: int, frame: FrameType | None) -> None:
        nonlocal broken_off
        if is_overdue() and _callee_frames(frame):
            broken_off = True
            _break_off()

    try:
        with _ticking(on_tick, is_overdue):
            result = _callee(function)
    except BaseException as error:
        if not broken_off or isinstance(error, KeyboardInterrupt):
            raise
    if broken_off:  # Also if the callee caught that, and made up a result.
        sys.settrace(tracer)
        STOP.check()
        raise DeadlineMissed
    return result


def _in_thread(function: Callable[[], T], seconds: float) -> T:
    future = start_thread(function, "keelrl-user-code")
    try:
        future.exception(seconds)
    except TimeoutError:
        raise DeadlineMissed from None
    return future.result()


@contextmanager
def _ticking(on_tick: Callable[[int, FrameType | None], None], is_overdue: Callable[[], bool]) -> Iterator[None]:
    """Tick by a thread for code that waits, and by CPU time for code that keeps the GIL, as a regex does."""
    ended, main = threading.Event(), threading.get_ident()

    def watch() -> None:
        while not ended.wait(TICK_SECONDS):
            if is_overdue():
                signal.pthread_kill(main, _TICK)

    handler = signal.signal(_TICK, on_tick)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS)
    watching = start_thread(watch, "keelrl-deadline")
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        ended.set()
        watching.result()
        signal.signal(_TICK, handler or signal.SIG_IGN)  # The default is to die of a tick that comes late.


def _callee(function: Callable[[], T]) -> T:
    return function()


def _callee_frames(frame: FrameType | None) -> list[FrameType]:
    """List the frames from `frame` out to `_callee`. Outside a call there are none, and nothing is broken off."""
    frames = []
    while frame is not None:
        frames.append(frame)
        if frame.f_code is _callee.__code__:
            return frames
        frame = frame.f_back
    return []


def _break_off(*_arguments: Any) -> NoReturn:
    raise _BreakOff
