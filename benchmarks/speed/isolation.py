"""Measure in a fresh process, so that peak memory is one side's own and nothing is left warm for the other."""

import contextlib
import multiprocessing
import pkgutil
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor


def _measure(function: str, *arguments) -> dict | None:
    started = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        result = pkgutil.resolve_name(f"benchmarks.speed.{function}")(*arguments)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return result and {"peak_gib": peak_gib, "process_seconds": time.perf_counter() - started} | result


def measure(function: str, *arguments) -> dict | None:
    """A function returns None if it does not apply to this machine."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, function, *arguments).result()
