"""Which boxes each trainer rank sends to each generator rank. Both sides work it out alone, from the plan."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from distrl.compiler.plan.model import Shape
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime import progress
from distrl.runtime.engine.weights.boxes import Box
from distrl.runtime.engine.weights.table import Piece, Seat, changing, pieces_of, seat_of
from distrl.runtime.errors import InputError


@dataclass(frozen=True, slots=True)
class Move:
    box: Box
    source: Box  # of the trainer's piece that holds it
    target: Piece


@dataclass(frozen=True)
class Bucket:
    """One message. Each side numbers its own ranks from 0."""

    turn: int  # among the buckets between these two ranks
    sender: int
    receiver: int
    moves: tuple[Move, ...]

    @cached_property
    def count(self) -> int:
        return sum(move.box.count for move in self.moves)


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
    def needs(seat: Seat) -> dict[tuple[int, ...], list[Move]]:
        progress.advance()
        moves = defaultdict(list)
        for piece in changing(generator, pieces_of(shape, generator, generator.parts[0], seat)):
            for source, ranks in holders[piece.box.name]:
                if box := source.overlap(piece.box):
                    moves[ranks].append(Move(box, source, piece))
        return moves

    pairs: dict[tuple[int, int], list[Move]] = defaultdict(list)
    for to in range(generator.parallel.world):
        for ranks, moves in needs(seat_of(generator.parallel, to)).items():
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


def _holders(shape: Shape, trainer: ModelRole) -> dict[str, list[tuple[Box, tuple[int, ...]]]]:
    """Each canonical tensor's disjoint boxes, with the ranks that hold each."""
    ranks_in = _ranks_by_seat(trainer.parallel)
    seats: dict[Box, list[Seat]] = defaultdict(list)
    for seat in ranks_in:
        progress.advance()
        for piece in changing(trainer, pieces_of(shape, trainer, trainer.parts[0], seat)):
            seats[piece.box].append(seat)

    @cache
    def ranks(*held_in: Seat) -> tuple[int, ...]:
        return tuple(sorted(rank for seat in held_in for rank in ranks_in[seat]))

    holders = defaultdict(list)
    for box, held_in in seats.items():
        holders[box.name].append((box, ranks(*held_in)))
    return dict(holders)


def _ranks_by_seat(parallel: Parallel) -> dict[Seat, list[int]]:
    ranks = defaultdict(list)
    for rank in range(parallel.world):
        ranks[seat_of(parallel, rank)].append(rank)
    return ranks


def _bounded(moves: list[Move], limit: int) -> Iterator[tuple[Move, ...]]:
    bucket: list[Move] = []
    filled = 0
    for move in moves:
        rows = move.box.size[0]
        most = max(limit // (move.box.count // rows), 1)
        for first in range(0, rows, most):
            box = move.box.narrow(0, first, min(most, rows - first))
            if bucket and filled + box.count > limit:
                yield tuple(bucket)
                bucket, filled = [], 0
            bucket.append(Move(box, move.source, move.target))
            filled += box.count
    yield tuple(bucket)
