"""Which slices each trainer rank sends to each generator rank. Both sides work it out alone, from the plan."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from distrl.compiler.plan.model import Shape
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime import progress
from distrl.runtime.errors import InputError
from distrl.runtime.weights.slices import TensorSlice
from distrl.runtime.weights.table import MeshCoordinate, Shard, changing, coordinate_of, shards_of


@dataclass(frozen=True, slots=True)
class Transfer:
    slice: TensorSlice
    source: TensorSlice  # of the trainer's shard that holds it
    target: Shard


@dataclass(frozen=True)
class Bucket:
    """One message. Each side numbers its own ranks from 0."""

    turn: int  # among the buckets between these two ranks
    sender: int
    receiver: int
    moves: tuple[Transfer, ...]

    @cached_property
    def count(self) -> int:
        return sum(move.slice.count for move in self.moves)


def route(
    shape: Shape,
    trainer: ModelRole,
    generator: ModelRole,
    *,
    sender: int | None,
    receiver: int | None,
    limit: int,
) -> list[Bucket]:
    """The buckets that pass through a process, which is a sender, a receiver or both.

    A bucket has at most `limit` values, or one row if that is longer. All processes sort theirs by one key, so
    none waits on another in a circle, and buckets that are close in that order join different pairs.
    """
    if trainer.lora != generator.lora:
        raise InputError("the plan's generator and policy differ in their `lora`; compile the spec again")
    holders = _holders(shape, trainer)
    colocated = sender is not None and receiver is not None

    @cache
    def needs(coordinate: MeshCoordinate) -> dict[tuple[int, ...], list[Transfer]]:
        progress.advance()
        moves = defaultdict(list)
        for shard in changing(generator, shards_of(shape, generator, generator.parts[0], coordinate)):
            for source, ranks in holders[shard.slice.name]:
                if slice_ := source.overlap(shard.slice):
                    moves[ranks].append(Transfer(slice_, source, shard))
        return moves

    pairs: dict[tuple[int, int], list[Transfer]] = defaultdict(list)
    for to in range(generator.parallel.world):
        for ranks, moves in needs(coordinate_of(generator.parallel, to)).items():
            # Replicas share the sending, unless the receiver has the values already.
            by = to if colocated and to in ranks else ranks[to * len(ranks) // generator.parallel.world]
            if by == sender or to == receiver:
                pairs[by, to] += moves
    buckets = [
        Bucket(turn, by, to, moves)
        for (by, to), all_moves in pairs.items()
        for turn, moves in enumerate(_bounded(all_moves, limit))
    ]
    return sorted(buckets, key=lambda bucket: (bucket.turn, bucket.sender ^ bucket.receiver, bucket.sender))


def _holders(shape: Shape, trainer: ModelRole) -> dict[str, list[tuple[TensorSlice, tuple[int, ...]]]]:
    """Each canonical tensor's disjoint slices, with the ranks that hold each."""
    ranks_in = _ranks_by_coordinate(trainer.parallel)
    coordinates: dict[TensorSlice, list[MeshCoordinate]] = defaultdict(list)
    for coordinate in ranks_in:
        progress.advance()
        for shard in changing(trainer, shards_of(shape, trainer, trainer.parts[0], coordinate)):
            coordinates[shard.slice].append(coordinate)

    @cache
    def ranks(*held_in: MeshCoordinate) -> tuple[int, ...]:
        return tuple(sorted(rank for coordinate in held_in for rank in ranks_in[coordinate]))

    holders = defaultdict(list)
    for slice_, held_in in coordinates.items():
        holders[slice_.name].append((slice_, ranks(*held_in)))
    return dict(holders)


def _ranks_by_coordinate(parallel: Parallel) -> dict[MeshCoordinate, list[int]]:
    ranks = defaultdict(list)
    for rank in range(parallel.world):
        ranks[coordinate_of(parallel, rank)].append(rank)
    return ranks


def _bounded(moves: list[Transfer], limit: int) -> Iterator[tuple[Transfer, ...]]:
    bucket: list[Transfer] = []
    filled = 0
    for move in moves:
        rows = move.slice.size[0]
        most = max(limit // (move.slice.count // rows), 1)
        for first in range(0, rows, most):
            slice_ = move.slice.narrow(0, first, min(most, rows - first))
            if bucket and filled + slice_.count > limit:
                yield tuple(bucket)
                bucket, filled = [], 0
            bucket.append(Transfer(slice_, move.source, move.target))
            filled += slice_.count
    yield tuple(bucket)
