"""The table in docs/models.md, for the most used architectures. `make models` writes all of it."""

import pytest

from scripts import models

MOST_USED = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5"),
    *("gemma3", "gemma4", "gpt_oss", "glm4_moe", "deepseek_v3", "nemotron_h"),
)


@pytest.mark.parametrize("architecture", MOST_USED)
def test_a_row_is_current(architecture):
    row = models.row(architecture)
    assert row.startswith(f"| `{architecture}` | yes |")
    assert row == models.written_rows()[architecture]


def test_every_architecture_has_a_row():
    assert models.written_rows().keys() == models.ARCHITECTURES.keys()
