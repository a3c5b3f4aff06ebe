import json
import os
from pathlib import Path

import pytest

from keelrl_train.rollout.rewards.builtin import exact, math


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("To get the answer, take 2 from 20.\n#### 18", "18", 1),
        ("To get the answer, take 2 from 20.\n#### 18", "2", 0),
        ("The answer needs 2 steps.\n#### 1,250 dollars\nThat is all.", "1250", 1),
        ("The answer needs 2 steps.\n#### -\\frac{1}{2}", "-0.5", 1),
        ("The answer needs 2 steps.\n#### $18.", "18", 1),
        ("#### 1. Add 2 and 3\nThe answer is 5.", "5", 1),
        ("#### Step 1\nIt is 5", "5", 1),
        ("#### 4\nNo, wait: \\boxed{5}", "5", 1),
        ("\\boxed{45}", "\\$45", 1),
        ("\\boxed{45}", "$45", 1),
        ("\\boxed{\\$45.50}", "$\\$45.5$", 1),
        ("\\boxed{46}", "\\$45", 0),
        ("\\boxed{0.00001}", 0.00001, 1),
        ("\\boxed{0.00001}", "1e-05", 1),
        ("\\boxed{10000000000000000}", 1e16, 1),
        ("\\boxed{0.0000002}", "0.0000001", 0),
        ("\\boxed{0.0000002}", 0.0000001, 0),
        ("\\boxed{1.0000002}", "1.0000001", 0),
        ("\\boxed{0.0000001}", 0, 0),
        ("\\boxed{0.333333}", "\\frac{1}{3}", 1),
        ("\\boxed{0.3}", 0.1 + 0.2, 1),
        ("\\boxed{10\\%}", "10", 1),
        ("No idea.", "5", 0),
    ],
)
def test_math(completion, answer, score):
    assert math([completion], [answer]) == [score]


def test_exact_takes_a_number_as_people_write_it_and_text_as_it_is():
    completions = ["12", "12.0", "0.00001", "1200", "12", "7", "12.5"]
    assert exact(completions, [12.0, 12.0, 1e-5, 1200.0, "12.0", "007", 12.0]) == [1, 1, 1, 1, 0, 0, 0]


@pytest.mark.acceptance
def test_each_gsm8k_solution_is_right_by_itself_and_wrong_when_changed():
    """Set GSM8K_JSONL to the path of the data set's test.jsonl or train.jsonl."""
    if "GSM8K_JSONL" not in os.environ:
        pytest.fail("Set GSM8K_JSONL to the path of GSM8K's test.jsonl.")
    solutions = [json.loads(line)["answer"] for line in Path(os.environ["GSM8K_JSONL"]).read_text().splitlines()]
    assert [line for line, score in enumerate(math(solutions, solutions), 1) if score != 1] == []
    changed = [f"{solution}1" for solution in solutions]
    assert [line for line, score in enumerate(math(changed, solutions), 1) if score != 0] == []
