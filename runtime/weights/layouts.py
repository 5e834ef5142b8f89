"""Which slices each rank of a role holds. Any process works that out for any role, from the plan."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime import progress
from distrl.runtime.weights.shards import MeshCoordinate, Shard
from distrl.runtime.weights.slices import DTYPES, TensorSlice
from distrl.runtime.weights.table import changing, coordinate_of, shards_of, whole_shards

if TYPE_CHECKING:
    from distrl.runtime.weights.transformers.skeleton import Skeleton

# Groups of ranks, and the slices that every rank of each group holds.
Layout = dict[tuple[int, ...], list[TensorSlice]]
Selection = Callable[[ModelRole, list[Shard]], list[Shard]]


def layout_of(model: Model, role: ModelRole, select: Selection = changing) -> Layout:
    if role.on_vllm:
        return _dealt_out(selected_tensors(model, role, select), role.parallel)
    if model.architecture.on_transformers:
        return _skeleton(model, role).layout()
    ranks: dict[MeshCoordinate, list[int]] = defaultdict(list)
    for rank in range(role.parallel.world):
        ranks[coordinate_of(role.parallel, rank)].append(rank)
    layout = {}
    for coordinate, alike in ranks.items():
        progress.advance()
        layout[tuple(alike)] = [
            shard.slice for shard in select(role, shards_of(model.architecture, role, role.parts[0], coordinate))
        ]
    return layout


def slices_of(layout: Layout, rank: int) -> list[TensorSlice]:
    return next(slices for ranks, slices in layout.items() if rank in ranks)


def selected_tensors(model: Model, role: ModelRole, select: Selection) -> list[TensorSlice]:
    """Whole, and in the model's order."""
    if model.architecture.on_transformers:
        assert select is changing  # vLLM takes no adapters there, so nothing frozen is ever sent
        return list(_skeleton(model, role).changing.values())
    return whole_tensors(select(role, whole_shards(model.architecture, role)))


def sync_dtype(model: Model, role: ModelRole) -> torch.dtype:
    """In which weights reach this generator."""
    return _skeleton(model, role).sync_dtype if model.architecture.on_transformers else DTYPES[role.dtype]


def _skeleton(model: Model, role: ModelRole) -> "Skeleton":
    from distrl.runtime.weights.transformers.skeleton import Skeleton  # transformers' models take seconds to import

    return Skeleton(model, role)


def _dealt_out(tensors: list[TensorSlice], parallel: Parallel) -> Layout:
    """An outside engine cuts whole tensors itself. A replica's ranks share out the receiving and the keeping."""
    shares: list[list[TensorSlice]] = [[] for _ in range(parallel.tp)]
    counts = [0] * parallel.tp
    for tensor in tensors:
        lightest = counts.index(min(counts))
        shares[lightest].append(tensor)
        counts[lightest] += tensor.count
    return {tuple(range(first, parallel.world, parallel.tp)): share for first, share in enumerate(shares)}


def whole_tensors(shards: list[Shard]) -> list[TensorSlice]:
    """Those that the shards are parts of, in their order."""
    return list(dict.fromkeys(TensorSlice.whole(shard.slice.name, shard.slice.shape) for shard in shards))
