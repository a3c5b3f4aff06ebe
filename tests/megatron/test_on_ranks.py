"""Launch the files whose tests run on several ranks."""

import re

import pytest

from tests.ranks import pytest_on_ranks, torchrun

SETUP, LAYOUTS, CONFORMANCE = (f"tests/megatron/{name}_on_ranks.py" for name in ("setup", "layouts", "conformance"))


@pytest.mark.slow
def test_two_ranks():
    pytest_on_ranks(2, SETUP, LAYOUTS, CONFORMANCE)


@pytest.mark.slow
def test_four_ranks():
    pytest_on_ranks(4, SETUP, CONFORMANCE, "-k", "tensor-pipeline or rank_order")


@pytest.mark.slow
def test_the_example_learns_although_it_imports_megatron_first():
    first, *_, last = map(float, re.findall(r"loss (\S+)", torchrun(2, "examples/megatron_setup.py")))
    assert last < first / 4


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_other_families_and_compiling_at_each_layout(ranks):
    pytest_on_ranks(ranks, CONFORMANCE, LAYOUTS, "-m", "acceptance", timeout=1700)


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_layouts_combined():
    pytest_on_ranks(4, LAYOUTS, CONFORMANCE, "-k", "not tensor-pipeline", timeout=1700)
