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
_TRADES_WEIGHTS = "get_reference_policy_logprobs"  # A callback may call it, and half a trade must never be saved.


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
        self.args[0].follow_up(sys._getframe().f_back)


class _Call:
    """One call in the main thread."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._frame: FrameType | None = None
        self.is_broken_off = False

    def run(self, function: Callable[[], T]) -> T:
        self._frame = sys._getframe()
        try:
            return function()
        finally:
            self._frame = None

    def is_overdue(self) -> bool:
        return time.monotonic() >= min(self._deadline, STOP.at)

    def on_tick(self, _number: int, frame: FrameType | None) -> None:
        if self.is_overdue() and self._frames_from(frame):
            self._break_off()

    def follow_up(self, frame: FrameType | None) -> None:
        """Get past a bare `except:` that swallowed the break: a tick would only land in its `try` again."""
        for inside in self._frames_from(frame):
            inside.f_trace = self._break_off
            sys.settrace(lambda *_: None)

    def _break_off(self, *_arguments: Any) -> NoReturn:
        self.is_broken_off = True
        raise _BreakOff(self)

    def _frames_from(self, frame: FrameType | None) -> list[FrameType]:
        """List the callee's frames, or none where it must not be broken off."""
        frames: list[FrameType] = []
        while frame is not None and frame.f_code.co_name != _TRADES_WEIGHTS:
            if frame is self._frame:
                return frames
            frames.append(frame)
            frame = frame.f_back
        return []


def interruptible(function: Callable[[], T], seconds: float = math.inf) -> T:
    """Call what may be broken off at any point: after `seconds`, with `DeadlineMissed`, or by `STOP`.

    Signals reach only the main thread. From another, a call with a deadline gets a thread that can be left behind.
    """
    STOP.check()
    if threading.current_thread() is not threading.main_thread():
        return function() if seconds == math.inf else _in_thread(function, seconds)
    call, tracer = _Call(seconds), sys.gettrace()
    try:
        with _ticking(call):
            result = call.run(function)
    except BaseException as error:
        if not call.is_broken_off or isinstance(error, KeyboardInterrupt):
            raise
    if call.is_broken_off:  # Also if the callee caught that, and made up a result.
        sys.settrace(tracer)
        STOP.check()
        raise DeadlineMissed
    return result


def _in_thread(function: Callable[[], T], seconds: float) -> T:
    future = start_thread(function, "user-code")
    try:
        future.exception(seconds)
    except TimeoutError:
        raise DeadlineMissed from None
    return future.result()


@contextmanager
def _ticking(call: _Call) -> Iterator[None]:
    """Tick by a thread for code that waits, and by CPU time for code that keeps the GIL, as a regex does."""
    ended, main = threading.Event(), threading.get_ident()

    def watch() -> None:
        while not ended.wait(TICK_SECONDS):
            if call.is_overdue():
                signal.pthread_kill(main, _TICK)

    handler = signal.signal(_TICK, call.on_tick)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS)
    watching = start_thread(watch, "deadline")
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        ended.set()
        watching.result()
        signal.signal(_TICK, handler or signal.SIG_IGN)  # The default is to die of a tick that comes late.
