"""SIGTERM and Ctrl-C ask a run to stop at the end of its step, or within it if that is not soon."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import attrs

from keelrl import KeelError
from keelrl_train.deadlines import STOP

GRACE_SECONDS = 5.0
"""Of the 30 that schedulers give. The rest is for the save."""


class Interrupted(KeelError):
    """A signal stopped the run, after it had saved. The same call resumes it."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@attrs.define
class StopRequest:
    steps_done: Callable[[], int]
    signal_number: int = 0

    def raise_if_made(self) -> None:
        if self.signal_number:
            raise self.error()

    def error(self) -> Interrupted:
        name, step = signal.Signals(self.signal_number).name, self.steps_done()
        return Interrupted(f"Stopped by {name} after step {step}. Run the same again to resume.", self.signal_number)


@contextmanager
def stop_on_signals(steps_done: Callable[[], int]) -> Iterator[StopRequest]:
    """Note a signal instead of dying of it. A second Ctrl-C does not wait."""
    request = StopRequest(steps_done)

    def handle(number: int, _frame: object) -> None:
        if request.signal_number and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number
        STOP.at, STOP.error = min(STOP.at, time.monotonic() + GRACE_SECONDS), request.error
        os.write(2, b"\nStopping, with a checkpoint. Ctrl-C again stops now.\n")  # print is not reentrant.

    with ExitStack() as handlers:
        handlers.callback(setattr, STOP, "at", math.inf)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                handlers.callback(signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL)
        yield request
