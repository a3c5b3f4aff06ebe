import subprocess
import sys

import pytest

from tests.train.support import EXAMPLES

SCRIPT = EXAMPLES.parent / "scripts/kill_campaign.py"


@pytest.mark.parametrize(
    ("arguments", "kills"),
    [
        pytest.param("--recipe grpo sft dpo lora multi_turn async --moments 2", 12, marks=pytest.mark.slow),
        pytest.param("--recipe loss advantage callbacks plugin --moments 5", 20, marks=pytest.mark.acceptance),
        pytest.param("--victim worker --moments 1", 1, marks=pytest.mark.slow),
        pytest.param("--moments 20", 20, marks=pytest.mark.acceptance),
        pytest.param("--victim worker --ranks 2 --moments 3", 3, marks=pytest.mark.acceptance),
    ],
)
def test_a_killed_run_ends_bit_identical(arguments, kills):
    result = subprocess.run([sys.executable, SCRIPT, *arguments.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(": identical") == kills
