"""Cuts rows into mini-batches, and a mini-batch into the shares of dp ranks."""

import heapq
from collections.abc import Sequence
from itertools import groupby

from distrl.runtime.batch import even_ranges


def mini_batches(groups: Sequence[int], updates: int, whole_groups: bool = False) -> list[list[int]]:
    """Row numbers for each update. Groups stay whole unless they may be split and are fewer than the updates."""
    rows = range(len(groups))
    units = _by_group(rows, groups)
    if len(units) < updates and not whole_groups:
        units = [[row] for row in rows]
    cuts = [[row for unit in part for row in units[unit]] for part in even_ranges(len(units), updates)]
    return [cut for cut in cuts if cut]


def shares(
    rows: Sequence[int], costs: Sequence[int], groups: Sequence[int], ranks: int, whole_groups: bool
) -> list[list[int]]:
    """Each rank's rows, in order, with costs as even as they can be. `costs` and `groups` are by row number."""
    units = _by_group(rows, groups)
    if whole_groups or len(units) == len(rows):
        return _longest_first(units, costs, ranks)
    return _consecutive(rows, costs, ranks)


def _by_group(rows: Sequence[int], groups: Sequence[int]) -> list[list[int]]:
    return [list(members) for _, members in groupby(rows, groups.__getitem__)]


def _longest_first(units: list[list[int]], costs: Sequence[int], ranks: int) -> list[list[int]]:
    taken: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    weighed = [(sum(costs[row] for row in unit), unit) for unit in units]
    for cost, unit in sorted(weighed, key=lambda item: -item[0]):
        load, rank = loads[0]
        taken[rank] += unit
        heapq.heapreplace(loads, (load + cost, rank))
    return [sorted(share) for share in taken]


def _consecutive(rows: Sequence[int], costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Breaks a group only at the border between two ranks, so that most prefixes are still computed once."""
    taken: list[list[int]] = [[] for _ in range(ranks)]
    total, before = max(sum(costs[row] for row in rows), 1), 0
    for row in rows:
        middle = before + costs[row] / 2
        taken[min(int(middle * ranks / total), ranks - 1)].append(row)
        before += costs[row]
    return taken
