from hypothesis import given
from hypothesis import strategies as st

from distrl.runtime.algorithms.batching import mini_batches, shares
from tests.runtime.algorithms.rows import flat

GROUPS = st.lists(st.integers(1, 4), max_size=8).map(lambda sizes: flat([it] * size for it, size in enumerate(sizes)))


def keeps_groups_whole(parts, groups):
    return sum(len({groups[row] for row in part}) for part in parts) == len(set(groups))


@given(GROUPS, st.integers(1, 12), st.booleans())
def test_mini_batches_hold_every_row_once_and_in_order(groups, updates, whole):
    cuts = mini_batches(groups, updates, whole)
    assert flat(cuts) == list(range(len(groups)))
    assert len(cuts) == min(updates, len(set(groups)) if whole else len(groups))
    if whole or len(set(groups)) >= updates:
        assert keeps_groups_whole(cuts, groups)


@given(GROUPS, st.integers(1, 5), st.booleans(), st.randoms())
def test_shares_hold_every_row_once_and_are_even(groups, ranks, whole, random):
    rows, costs = list(range(len(groups))), [random.randint(1, 50) for _ in groups]
    parts = shares(rows, costs, groups, ranks, whole)
    assert (len(parts), sorted(flat(parts))) == (ranks, rows)
    assert not whole or keeps_groups_whole(parts, groups)
    units = [sum(costs[row] for row in rows if groups[row] == group) for group in set(groups)] if whole else costs
    assert max(sum(costs[row] for row in part) for part in parts) <= sum(costs) / ranks + max(units, default=0)
