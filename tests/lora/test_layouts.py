from pathlib import Path

import pytest

from tests.ranks import pytest_on_ranks


@pytest.mark.acceptance
def test_lora_at_every_layout():
    """CI runs one case for each backend, in the launches of their own tests."""
    assert " passed" in pytest_on_ranks(2, Path(__file__).with_name("layouts_on_ranks.py"))
