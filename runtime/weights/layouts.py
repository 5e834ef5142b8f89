"""Which slices each rank of a role holds. Any process works that out for any role, from the plan."""

from collections import defaultdict
from collections.abc import Callable

from distrl.compiler.plan.model import Shape
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime import progress
from distrl.runtime.weights.slices import TensorSlice
from distrl.runtime.weights.table import MeshCoordinate, Shard, changing, coordinate_of, shards_of

# Groups of ranks, and the slices that every rank of each group holds.
Layout = dict[tuple[int, ...], list[TensorSlice]]
Selection = Callable[[ModelRole, list[Shard]], list[Shard]]


def layout_of(shape: Shape, role: ModelRole, select: Selection = changing) -> Layout:
    ranks: dict[MeshCoordinate, list[int]] = defaultdict(list)
    for rank in range(role.parallel.world):
        ranks[coordinate_of(role.parallel, rank)].append(rank)
    layout = {}
    for coordinate, alike in ranks.items():
        progress.advance()
        layout[tuple(alike)] = [
            shard.slice for shard in select(role, shards_of(shape, role, role.parts[0], coordinate))
        ]
    return layout
