"""The rewards that need no code."""

import re
import threading
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from keelrl import DataError

MATH_TIMEOUT_SECONDS = 5

# Not a heading of Markdown, such as "#### Step 2" or "#### 2. Add them", unless nothing follows it.
_FINAL_LINE = re.compile(r"####[ \t]*(?!\d+[.):] +\D)([-+$\\.\d].*)|####\s*(.+)\s*\Z")
_SCIENTIFIC = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,3}")


def exact(completions: Sequence[str], answer: Sequence[Any], **_columns: Any) -> list[float]:
    """1 for a completion that is the answer, apart from white space at its ends, else 0. The number 12.0 is also 12."""
    spellings = [(answer_text(one).strip(), _plain(one) if isinstance(one, float) else None) for one in answer]
    return [float(text.strip() in wanted) for text, wanted in zip(completions, spellings, strict=True)]


def math(completions: Sequence[str], answer: Sequence[Any], **_columns: Any) -> list[float]:
    """1 for a completion whose final answer is mathematically equal to the answer, else 0.

    In a worked solution, such as GSM8K's, the final answer is what follows `####`.
    """
    from math_verify import parse, verify  # Brings in sympy, which takes a second.

    # math-verify's deadlines are signals, which only the main thread may set.
    timeout = MATH_TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None

    def grade(completion: str, solution: str) -> float:
        wanted = parse(_as_latex(solution.rpartition("####")[2]), parsing_timeout=timeout)
        if not wanted:
            raise DataError(f"The math reward finds no expression in the answer {solution!r:.80}.")
        given = parse(_final_answer(completion), parsing_timeout=timeout)
        return float(verify(wanted, given, timeout_seconds=timeout) and _agree_in_digits(wanted[0], given[0]))

    return [grade(text, answer_text(solution)) for text, solution in zip(completions, answer, strict=True)]


def answer_text(answer: Any) -> str:
    if isinstance(answer, list | dict) or answer != answer:
        raise DataError(f"For `exact` and `math`, an answer must be text or a number, not {answer!r:.80}.")
    return str(answer)


def _plain(number: float | str) -> str:
    """Write a number with no exponent, and no zeros after its last decimal."""
    return f"{Decimal(str(number)).normalize():f}"


def _as_latex(final: str) -> str:
    final = final.strip().replace("\\$", "")
    if _SCIENTIFIC.fullmatch(final):
        final = _plain(final)
    is_marked_up = final.count("$") > 1 or "\\boxed" in final
    return final if is_marked_up else f"${final.replace('$', '')}$"  # One dollar sign is a currency.


def _final_answer(completion: str) -> str:
    """Return what follows `####`, unless a box comes later. math-verify would prefer a number after "answer"."""
    marks = list(_FINAL_LINE.finditer(completion))
    if not marks or "\\boxed" in completion[marks[-1].end() :]:
        return completion
    final = marks[-1][1] or marks[-1][2]
    return final if re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{2}", final) else _as_latex(final.rstrip(". \r"))


def _agree_in_digits(*numbers: Any) -> bool:
    """math-verify rounds to six decimals. Two numbers must also agree in all decimals that both have, and in size."""
    if not all(getattr(one, "is_Float", False) or getattr(one, "is_Rational", False) for one in numbers):
        return True
    decimals = [len(_plain(str(one)).partition(".")[2]) for one in numbers if one.is_Float]
    wanted, given = (Fraction(str(one)) if one.is_Float else Fraction(one.p, one.q) for one in numbers)
    return abs(wanted - given) * 10 ** min(decimals, default=0) < 1 and abs(wanted - given) <= abs(wanted) / 1000
