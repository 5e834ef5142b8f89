"""Shares out Muon's matrices among the ranks that hold their parts, in rounds whose memory is bounded."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from distrl.compiler.plan.kernels import MUON_ROUND
from distrl.runtime.weights.slices import TensorSlice

_Parts = list[tuple[int, TensorSlice]]  # each with the rank that holds it


class MatrixJob(NamedTuple):
    """One replica of a matrix."""

    name: str
    shape: tuple[int, ...]
    owner: int  # the rank that orthogonalises it
    parts: _Parts


def rounds_of(held: Sequence[list[TensorSlice]], rank: int) -> list[tuple[list[MatrixJob], bool]]:
    """For each round, the jobs that this rank has a part in, and whether any job of that round spans ranks.

    In a round, no rank holds or owns more than `MUON_ROUND` values, unless that is of a single matrix.
    """
    rounds: list[list[MatrixJob]] = []
    loads: list[Counter[tuple[int, str]]] = []
    owned, latest = Counter[int](), Counter[int]()
    for parts in _replicas(held):
        name, shape = parts[0][1].name, parts[0][1].shape
        owner = min((holder for holder, _ in parts), key=owned.__getitem__)
        owned[owner] += prod(shape)
        adds = Counter({(owner, "owns"): prod(shape)})
        for holder, part in parts:
            adds[holder, "holds"] += part.count
        number = latest[owner]
        while number < len(rounds) and any(
            loads[number][key] and loads[number][key] + count > MUON_ROUND for key, count in adds.items()
        ):
            number += 1
        if number == len(rounds):
            rounds.append([])
            loads.append(Counter())
        latest[owner] = number
        loads[number].update(adds)
        rounds[number].append(MatrixJob(name, shape, owner, parts))
    return [
        (
            [job for job in jobs if any(holder == rank for holder, _ in job.parts)],
            any(holder != job.owner for job in jobs for holder, _ in job.parts),
        )
        for jobs in rounds
    ]


def _replicas(held: Sequence[list[TensorSlice]]) -> Iterator[_Parts]:
    """Where ranks hold equal parts, the first holder of each part works with the other first holders, and so on."""
    holders: dict[str, dict[TensorSlice, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, slices in enumerate(held):
        for slice_ in slices:
            holders[slice_.name][slice_].append(rank)
    for parts in holders.values():
        for ranks in zip(*parts.values(), strict=True):
            yield list(zip(ranks, parts, strict=True))
