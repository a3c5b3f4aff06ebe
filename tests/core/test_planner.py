import numpy as np
import pytest

from keelrl.toolkit.packing.pack import Pack
from keelrl.toolkit.packing.planner import Limits, plan


def random_rows(random):
    """Rows over two tokens, so that prefixes, repeats and empty rows are common."""
    return [random.integers(2, size=random.integers(12)) for _ in range(random.integers(40))]


def distinct_prefixes(rows):
    return len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})


def groups(count, samples, prompt, response):
    random = np.random.default_rng(0)
    prompts = random.integers(10**6, size=(count, prompt))
    return [np.concatenate([each, random.integers(10**6, size=response)]) for each in prompts for _ in range(samples)]


@pytest.mark.parametrize("seed", range(200))
def test_a_plan_has_each_row_once_within_the_caps_and_with_units_whole(seed):
    random = np.random.default_rng(seed)
    rows = random_rows(random)
    units = random.integers(len(rows) + 1, size=len(rows)).tolist() if seed % 2 else None
    limits = Limits(
        tokens=int(random.integers(1, 60)),
        rows=[None, 1, 3][seed % 3],
        share_prefixes=seed % 5 > 0,
        padded=seed % 7 == 0,
    )
    replicas = int(random.integers(1, 6))
    shares = plan(rows, limits, replicas, units)
    batches = [batch for share in shares for batch in share]
    assert len(shares) == replicas
    assert sorted(row for batch in batches for row in batch) == list(range(len(rows)))
    unit_of = units or range(len(rows))
    assert sum(len({unit_of[row] for row in batch}) for batch in batches) == len(set(unit_of))
    for batch in batches:
        held = [rows[row] for row in batch]
        if len({unit_of[row] for row in batch}) > 1:
            shared = distinct_prefixes(held) if limits.share_prefixes else sum(map(len, held))
            assert (len(held) * max(map(len, held)) if limits.padded else shared) <= limits.tokens
            assert len(held) <= (limits.rows or len(held))


@pytest.mark.parametrize("seed", range(100))
def test_a_pack_has_each_distinct_prefix_once_and_spells_every_row(seed):
    rows = random_rows(np.random.default_rng(seed))
    pack = Pack.of(rows)
    assert len(pack) == max(1, distinct_prefixes(rows))
    for row, branch in zip(rows, pack.branches, strict=False):
        assert pack.tokens[branch.path].tolist() == row.tolist()
        assert pack.positions[branch.path].tolist() == list(range(len(row)))


def test_cuts_fall_between_groups_when_a_group_fits():
    batches = plan(groups(6, 8, prompt=100, response=50), Limits(tokens=1200))[0]
    assert [len({row // 8 for row in batch}) for batch in batches] == [2, 2, 2]


def test_groups_stay_on_one_replica_where_balance_allows():
    shares = plan(groups(8, 8, prompt=100, response=50), Limits(tokens=10**6), replicas=4)
    assert [len({row // 8 for row in share[0]}) for share in shares] == [2, 2, 2, 2]


def test_a_lone_group_is_split_for_balance():
    shares = plan(groups(1, 8, prompt=100, response=50), Limits(tokens=10**6), replicas=2)
    assert [len(share[0]) for share in shares] == [4, 4]


def test_replicas_are_balanced_by_tokens_and_not_by_rows():
    random = np.random.default_rng(0)
    rows = [random.integers(10**6, size=int(random.pareto(3) * 100) + 1) for _ in range(2000)]
    loads = [sum(len(rows[row]) for batch in share for row in batch) for share in plan(rows, Limits(tokens=4096), 8)]
    assert max(loads) < 1.1 * np.mean(loads)
