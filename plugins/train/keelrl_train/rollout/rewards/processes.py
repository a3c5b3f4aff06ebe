"""Run a grader in processes of its own, which can be ended and replaced."""

import os
import random
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import loky
import numpy

from keelrl import DataError
from keelrl.toolkit.threads import start_thread
from keelrl_train.config.sections import RewardConfig
from keelrl_train.rollout.rewards.styles import Call, Logged, load_reward
from keelrl_train.user_code import blamed, timed_out

Outcome = tuple[Any, Logged] | None
"""What a call returned, or None if its process crashed or hung."""

_function: Callable[..., Any]
"""In a grader's process."""


class GraderProcesses:
    """An executor for each process, since one that loses a process fails all its other calls too."""

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._executors: dict[int, Any] = {}
        self._waiting: SimpleQueue[tuple[int, Call, int]] = SimpleQueue()

    def start(self, calls: Sequence[Call]) -> list[Future[dict[int, Outcome]]]:
        """Each future has the outcomes of one process, by the index of the call."""
        self._waiting = SimpleQueue()
        for index, call in enumerate(calls):
            self._waiting.put((index, call, random.getrandbits(32)))
        slots = range(min(self._config.processes, len(calls)))
        return [start_thread(partial(self._serve, slot, self._waiting), "keelrl-grader") for slot in slots]

    def close(self) -> None:
        with suppress(Empty):
            while True:
                self._waiting.get_nowait()
        for slot in list(self._executors):
            self._end(slot)

    def _serve(self, slot: int, waiting: SimpleQueue[tuple[int, Call, int]]) -> dict[int, Outcome]:
        outcomes = {}
        with suppress(Empty):
            while True:
                index, call, seed = waiting.get_nowait()
                outcomes[index] = self._call(slot, call, seed)
        return outcomes

    def _call(self, slot: int, call: Call, seed: int) -> Outcome:
        with blamed(f"{call.who}, on its way to or from a process,"):
            if (executor := self._executors.get(slot)) is None:
                executor = self._executors[slot] = loky.ProcessPoolExecutor(1)
                executor.submit(_load, self._config.function).result()  # Its imports do not count against the deadline.
            try:
                outcome: Outcome = executor.submit(_run, call, seed).result(self._config.timeout_seconds)
                return outcome
            except (TimeoutError, BrokenExecutor) as error:
                self._end(slot)
                if self._config.failed_score is not None:
                    return None
                problem = (
                    f"{call.who} crashed its process."
                    if isinstance(error, BrokenExecutor)
                    else timed_out(call.who, self._config.timeout_seconds)
                )
                raise DataError(f"{problem} With failed_score, such a completion gets that score.") from None

    def _end(self, slot: int) -> None:
        if executor := self._executors.pop(slot, None):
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


def _run(call: Call, seed: int) -> tuple[Any, Logged]:
    random.seed(seed)
    numpy.random.seed(seed)
    return call(_function)
