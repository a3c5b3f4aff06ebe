"""What both sides are asked to do."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICKSTART_DATA = Path(__file__).parents[2] / "examples" / "data" / "max_train.jsonl"


@dataclass(frozen=True)
class Workload:
    prompts: int = 4
    samples: int = 8
    """0 is SFT on the worked answers."""
    new_tokens: int = 64
    """In each turn."""
    exact_length: bool = True
    turns: int = 1
    solved_examples: int = 0
    first_problem: int = 0
    """From GSM8K's row 71, prompts have about 105 tokens alone, and 680 after three solved examples."""
    trl_micro_batch: int = 8
    steps: int = 1
    temperature: float = 1.0
    lr: float = 1e-6
    quickstart: bool = False
    hybrid: bool = False
    """Run a random Qwen3.5 in place of SmolLM2."""
    layers: int | None = None
    """Run only the model's first layers."""


@dataclass(frozen=True)
class Inputs:
    model: str = MODEL
    gsm8k: str | None = None


WORKLOADS = {
    "zero-shot": Workload(first_problem=71),
    "few-shot": Workload(solved_examples=3, first_problem=71, trl_micro_batch=4),
    "agent": Workload(turns=8, new_tokens=24, first_problem=71, trl_micro_batch=4, layers=6),
    "hybrid": Workload(solved_examples=3, first_problem=71, trl_micro_batch=4, hybrid=True),
    "sft": Workload(prompts=16, samples=0),
    "uneven": Workload(prompts=4, samples=4, new_tokens=256, exact_length=False, trl_micro_batch=4),
    "quickstart": Workload(
        new_tokens=2, exact_length=False, steps=15, temperature=0.7, lr=2e-5, quickstart=True, trl_micro_batch=32
    ),
}


def rows_of(workload: Workload, gsm8k: str | None) -> list[dict]:
    """Return the rows of every step, in TRL's standard or conversational columns."""
    count = workload.prompts * workload.steps
    if workload.quickstart:
        return _read(QUICKSTART_DATA)[:count]
    problems = _read(gsm8k)[workload.first_problem :] if gsm8k else _made_up_problems(count + workload.solved_examples)
    solved, asked = problems[: workload.solved_examples], problems[workload.solved_examples :][:count]
    examples = "".join(f"Question: {each['question']}\nAnswer: {each['answer']}\n\n" for each in solved)
    questions = [f"{examples}Question: {each['question']}\nAnswer:" if solved else each["question"] for each in asked]
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    if workload.samples:
        return rows
    return [
        row | {"completion": [{"role": "assistant", "content": each["answer"]}]}
        for row, each in zip(rows, asked, strict=True)
    ]


def reward_of(workload: Workload):
    """The quickstart's exact match, or else noise, so that no group has equal rewards and is skipped."""
    noise = random.Random(0)

    def reward(completions, answer=None, **_columns):
        if workload.quickstart:
            return [float(text.strip() == str(right)) for text, right in zip(completions, answer, strict=True)]
        return [noise.random() for _ in completions]

    return reward


def summed(steps: list[dict]) -> dict:
    return {key: sum(step.get(key, 0) for step in steps) for key in steps[0]}


def once_warm(steps: list[dict]) -> dict:
    """Sum the second of two rounds over the same rows. What the first took longer is the warm-up."""
    cold, warm = summed(steps[: len(steps) // 2]), summed(steps[len(steps) // 2 :])
    return warm | {"warm_up_seconds": cold["seconds"] - warm["seconds"]}


def _read(path: str | Path) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def _made_up_problems(count: int) -> list[dict]:
    """Word problems of about GSM8K's lengths, for a machine without that data set."""
    choose, problems = random.Random(0), []
    for _ in range(count):
        amounts = [choose.randint(11, 99) for _ in range(choose.randint(3, 7))]
        sales = " ".join(f"On day {day} it sells {amount} loaves." for day, amount in enumerate(amounts, 1))
        sums = [
            f"After day {day} it has sold {sum(amounts[:day])} loaves in all." for day in range(1, len(amounts) + 1)
        ]
        question = f"Bakery number {choose.randint(1, 999)} is open. {sales} How many loaves does it sell?"
        problems.append({"question": question, "answer": "\n".join([*sums, f"#### {sum(amounts)}"])})
    return problems
