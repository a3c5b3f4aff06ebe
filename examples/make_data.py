"""Write the examples' small data sets to examples/data/. Held-out rows never share a problem with training rows."""

import calendar
import json
import random
from collections.abc import Callable
from datetime import date, timedelta
from itertools import combinations
from pathlib import Path

FOLDER = Path(__file__).parent / "data"
Row = dict[str, str]


def two_numbers(rng: random.Random) -> list[list[int]]:
    """Return every pair of different two-digit numbers once, in a random order, and each either way round."""
    pairs = [rng.sample(pair, 2) for pair in combinations(range(10, 100), 2)]
    return rng.sample(pairs, len(pairs))


def larger(rng: random.Random) -> list[Row]:
    return [{"prompt": f"max({a}, {b}) = ", "answer": str(max(a, b))} for a, b in two_numbers(rng)]


def smaller(rng: random.Random) -> list[Row]:
    """DPO moves a model away from what is rejected, so that is what it tends to say: 10, or else the wrong number."""
    pairs = [sorted(pair) + pair for pair in two_numbers(rng) if 10 not in pair]
    return [
        {"prompt": f"min({a}, {b}) = ", "chosen": str(low), "rejected": str(rng.choice([10, 10, high]))}
        for low, high, a, b in pairs
    ]


def ranked(rng: random.Random) -> list[Row]:
    """The problems of `larger`. A reward model must have seen what a policy will try: the other number, 10, or any."""
    rows = []
    for a, b in two_numbers(rng):
        other = rng.choice([number for number in range(100) if number != max(a, b)])
        wrong = rng.choice([min(a, b), min(a, b), 10, other])
        rows.append({"prompt": f"max({a}, {b}) = ", "chosen": str(max(a, b)), "rejected": f"{wrong:02d}"})
    return rows


def dates(rng: random.Random) -> list[Row]:
    days = [date(1950, 1, 1) + timedelta(days=offset) for offset in rng.sample(range(30_000), 1000)]
    return [
        {"prompt": f"When is {day.day} {calendar.month_name[day.month]} {day.year}?", "answer": day.isoformat()}
        for day in days
    ]


def arithmetic(rng: random.Random) -> list[Row]:
    rows = []
    for a, b in two_numbers(rng):
        question, answer = rng.choice([(f"{a} times {b}", a * b), (f"{a} plus {b}", a + b), (f"{a} minus {b}", a - b)])
        rows.append({"prompt": f"What is {question}?", "answer": str(answer)})
    return rows


def products(rng: random.Random) -> list[Row]:
    return [{"prompt": f"What is {a} times {b}?", "answer": str(a * b)} for a, b in two_numbers(rng)]


def write_demonstrations(count: int) -> None:
    """One in three calls the tool, and the others estimate. Neither split of `products` reaches their problems."""
    numbers = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "multiply", "parameters": numbers}}]
    lines = []
    for index, (a, b) in enumerate(two_numbers(random.Random(0))[-count:]):
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        messages = [{"role": "user", "content": f"What is {a} times {b}?"}]
        if index % 3 == 0:
            messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}]
        messages.append({"role": "assistant", "content": f"About {round(a * b, -2)}" if index % 3 else str(a * b)})
        lines.append(json.dumps({"messages": messages, "tools": tools}) + "\n")
    (FOLDER / "products_demonstrations.jsonl").write_text("".join(lines))


def write(make_rows: Callable[[random.Random], list[Row]], name: str, training: int, held_out: int) -> None:
    rows = make_rows(random.Random(0))
    for split, part in (("eval", rows[:held_out]), ("train", rows[held_out : held_out + training])):
        (FOLDER / f"{name}_{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    write(larger, "max", training=400, held_out=200)
    write(smaller, "min", training=200, held_out=100)
    write(ranked, "ranked", training=400, held_out=200)
    write(dates, "dates", training=200, held_out=50)
    write(arithmetic, "arithmetic", training=100, held_out=50)
    write(products, "products", training=50, held_out=32)
    write_demonstrations(96)
