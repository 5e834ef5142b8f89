"""Which slices each rank of a source sends to each rank of a sink. Both sides work it out alone."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from distrl.runtime import progress
from distrl.runtime.errors import RunError
from distrl.runtime.weights.layouts import Layout
from distrl.runtime.weights.slices import TensorSlice

# Each canonical tensor's disjoint slices, with the ranks that hold each.
_Holders = dict[str, list[tuple[TensorSlice, tuple[int, ...]]]]


@dataclass(frozen=True, slots=True)
class Transfer:
    slice: TensorSlice
    source: TensorSlice  # the sender's that holds it
    target: TensorSlice  # the receiver's


@dataclass(frozen=True)
class Bucket:
    """One message. Each side numbers its own ranks from 0."""

    turn: int  # among the buckets between these two ranks
    sender: int
    receiver: int
    transfers: tuple[Transfer, ...]

    @cached_property
    def count(self) -> int:
        return sum(transfer.slice.count for transfer in self.transfers)


def route(source: Layout, sink: Layout, *, sender: int | None, receiver: int | None, limit: int) -> list[Bucket]:
    """The buckets that pass through a process, which is a sender, a receiver or both.

    A bucket has at most `limit` values, or one row if that is longer. All processes sort theirs by one key, so
    none waits on another in a circle, and buckets that are close in that order join different pairs.
    """
    holders, receivers = _holders(source), sum(map(len, sink))
    colocated = sender is not None and receiver is not None
    pairs: dict[tuple[int, int], list[Transfer]] = defaultdict(list)
    for alike, slices in sink.items():
        progress.advance()
        for ranks, transfers in _needs(slices, holders).items():
            for to in alike:
                # Replicas share the sending, unless the receiver has the values already.
                by = to if colocated and to in ranks else ranks[to * len(ranks) // receivers]
                if by == sender or to == receiver:
                    pairs[by, to] += transfers
    buckets = [
        Bucket(turn, by, to, bounded)
        for (by, to), transfers in pairs.items()
        for turn, bounded in enumerate(_bounded(transfers, limit))
    ]
    return sorted(buckets, key=lambda bucket: (bucket.turn, bucket.sender ^ bucket.receiver, bucket.sender))


def _holders(source: Layout) -> _Holders:
    groups = list(source)
    held_by: dict[TensorSlice, list[int]] = defaultdict(list)
    for number, slices in enumerate(source.values()):
        for slice_ in slices:
            held_by[slice_].append(number)

    @cache
    def ranks(*numbers: int) -> tuple[int, ...]:
        return tuple(sorted(rank for number in numbers for rank in groups[number]))

    holders = defaultdict(list)
    for slice_, numbers in held_by.items():
        holders[slice_.name].append((slice_, ranks(*numbers)))
    return dict(holders)


def _needs(targets: list[TensorSlice], holders: _Holders) -> dict[tuple[int, ...], list[Transfer]]:
    """By the ranks that can send them."""
    needs = defaultdict(list)
    for target in targets:
        found = 0
        for source, ranks in holders.get(target.name, ()):
            if common := source.overlap(target):
                needs[ranks].append(Transfer(common, source, target))
                found += common.count
        if found != target.count:
            raise RunError(f"a sync would miss `{target.name}`: the sender has {found} of {target.count} values")
    return needs


def _bounded(transfers: list[Transfer], limit: int) -> Iterator[tuple[Transfer, ...]]:
    bucket: list[Transfer] = []
    filled = 0
    for transfer in transfers:
        rows = transfer.slice.size[0]
        most = max(limit // (transfer.slice.count // rows), 1)
        for first in range(0, rows, most):
            part = transfer.slice.narrow(0, first, min(most, rows - first))
            if bucket and filled + part.count > limit:
                yield tuple(bucket)
                bucket, filled = [], 0
            bucket.append(Transfer(part, transfer.source, transfer.target))
            filled += part.count
    yield tuple(bucket)
