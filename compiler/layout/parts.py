"""Which layers and ranks each of a role's sets of processes has."""

from dataclasses import replace
from itertools import accumulate

from distrl.compiler.layout.ranks import rank_groups
from distrl.compiler.plan.placement import Chunk, Part
from distrl.compiler.plan.roles import Edge, ModelRole


def with_parts(name: str, role: ModelRole) -> ModelRole:
    """Once the role's layout is settled."""
    edge, groups = role.edge, rank_groups(role.parallel)
    starts = list(accumulate(role.layers, initial=edge.first_layers if edge else 0))
    chunks = tuple(
        Chunk(
            pp_rank=stage % role.parallel.pp,
            first_layer=starts[stage],
            layers=count,
            embedding=not edge and stage == 0,
            head=not edge and stage == len(role.layers) - 1,
        )
        for stage, count in enumerate(role.layers)
    )
    own = Part(name=name, role=name, processes=role.processes, parallel=role.parallel, groups=groups, chunks=chunks)
    return replace(role, groups=groups, parts=(own, _edge_part(name, edge, starts[-1])) if edge else (own,))


def _edge_part(role: str, edge: Edge, first_of_last_layers: int) -> Part:
    return Part(
        name=f"{role}.edge",
        role=role,
        on_edge=True,
        processes=edge.processes,
        parallel=edge.parallel,
        groups=rank_groups(edge.parallel),
        chunks=(
            Chunk(pp_rank=0, first_layer=0, layers=edge.first_layers, embedding=True, head=False),
            Chunk(pp_rank=0, first_layer=first_of_last_layers, layers=edge.last_layers, embedding=False, head=True),
        ),
    )
