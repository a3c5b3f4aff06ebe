"""Run a grader in processes of its own, which can be ended and replaced."""

import os
import random
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import loky
import numpy

from keelrl import DataError
from keelrl.toolkit.threads import start_thread
from keelrl_train.config.sections import RewardConfig
from keelrl_train.rollout.rewards.styles import Call, Outcome, load_reward
from keelrl_train.user_code import blamed, timed_out

_function: Callable[..., Any]
"""In a grader's process."""


class GraderProcesses:
    """A thread and an executor for each process, since one that loses a process fails all its other calls too."""

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._threads: ThreadPoolExecutor | None = None
        self._executors: dict[threading.Thread, Any] = {}

    def submit(self, call: Call) -> Future[Outcome | None]:
        """The outcome is None if the process crashed or hung."""
        self._threads = self._threads or ThreadPoolExecutor(self._config.processes, "keelrl-grader")
        return self._threads.submit(self._call, self._threads, call, random.getrandbits(32))

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._threads = None
        for thread in list(self._executors):
            self._end(thread)

    def _call(self, threads: ThreadPoolExecutor, call: Call, seed: int) -> Outcome | None:
        thread, seconds = threading.current_thread(), self._config.timeout_seconds
        with blamed(f"{call.who}, on its way to or from a process,"):
            if (executor := self._executors.get(thread)) is None:
                executor = self._executors[thread] = loky.ProcessPoolExecutor(1)
                if self._threads is not threads:  # `close` has come meanwhile, and may have missed this one.
                    self._end(thread)
                    return None
                executor.submit(_load, self._config.function).result()  # Its imports do not count against the deadline.
            try:
                outcome: Outcome = executor.submit(_run, call, seed).result(seconds)
                return outcome
            except (TimeoutError, BrokenExecutor) as error:
                self._end(thread)
                if self._config.failed_score is not None:
                    return None
                has_crashed = isinstance(error, BrokenExecutor)
                problem = f"{call.who} crashed its process." if has_crashed else timed_out(call.who, seconds)
                raise DataError(f"{problem} With failed_score, such a completion gets that score.") from None

    def _end(self, thread: threading.Thread) -> None:
        if executor := self._executors.pop(thread, None):
            executor.shutdown(kill_workers=True)


def _load(spec: Any) -> None:
    global _function
    # A terminal or a scheduler signals every process. Dying of that would pass for a crash of the grader.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    start_thread(partial(_exit_with, os.getppid()), "keelrl-orphan")
    _function = load_reward(spec)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _run(call: Call, seed: int) -> Outcome:
    random.seed(seed)
    numpy.random.seed(seed)
    return call(_function)
