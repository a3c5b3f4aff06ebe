"""The rewards that need no code."""

import threading
from collections.abc import Sequence
from typing import Any

from keelrl import DataError

MATH_TIMEOUT_SECONDS = 5


def exact(completions: Sequence[str], answer: Sequence[Any], **_columns: Any) -> list[float]:
    """1 for a completion that is the answer, apart from white space at its ends, else 0."""
    return [float(text.strip() == _text(wanted).strip()) for text, wanted in zip(completions, answer, strict=True)]


def math(completions: Sequence[str], answer: Sequence[Any], **_columns: Any) -> list[float]:
    """1 for a completion whose final answer is mathematically equal to the answer, else 0.

    In a worked solution, such as GSM8K's, the answer is what follows `####`.
    """
    from math_verify import parse, verify  # Brings in sympy, which takes a second.

    # math-verify's deadlines are signals, which only the main thread may set.
    timeout = MATH_TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None

    def grade(completion: str, solution: str) -> float:
        final = solution.rpartition("####")[2].strip()
        is_marked_up = "$" in final or "\\boxed" in final
        wanted = parse(final if is_marked_up else f"${final}$", parsing_timeout=timeout)
        if not wanted:
            raise DataError(f"The math reward finds no expression in the answer {solution!r:.80}.")
        return float(verify(wanted, parse(completion, parsing_timeout=timeout), timeout_seconds=timeout))

    return [grade(text, _text(solution)) for text, solution in zip(completions, answer, strict=True)]


def _text(answer: Any) -> str:
    if isinstance(answer, list | dict):
        raise DataError(f"For `exact` and `math`, an answer must be text or a number, not {answer!r:.80}.")
    return str(answer)
