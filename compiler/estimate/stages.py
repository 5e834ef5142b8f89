"""What each pipeline rank of a role holds."""

from collections import Counter
from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import ModelRole


class Stage(NamedTuple):
    pp_rank: int
    spans: tuple[range, ...]  # the layers of each of its chunks
    embedding: bool
    head: bool
    on_edge: bool = False

    @property
    def chunks(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    @property
    def layers(self) -> int:
        return sum(map(len, self.spans))


def stage_at(role: ModelRole, pp_rank: int) -> Stage:
    """One of the stages on the role's own pool."""
    return _stages(role.layers, role.parallel.pp, role.edge.first_layers if role.edge else None)[pp_rank]


def edge_stages(role: ModelRole) -> tuple[Stage, ...]:
    if role.edge is None:
        return ()
    last = role.edge.first_layers + sum(role.layers)
    spans = range(role.edge.first_layers), range(last, last + role.edge.last_layers)
    return (Stage(0, spans, embedding=True, head=True, on_edge=True),)


def leading_stages(architecture: Architecture, role: ModelRole) -> tuple[Stage, ...]:
    """Its own pool's stages that can be fullest or slowest: the ends, and any with layers that those before lack."""
    return _leading(architecture, role.layers, role.parallel.pp, role.edge.first_layers if role.edge else None)


def layout_of(role: ModelRole, stage: Stage) -> Parallel:
    return role.edge.parallel if role.edge and stage.on_edge else role.parallel


@lru_cache(maxsize=1024)
def _stages(layers: tuple[int, ...], pp: int, on_edge: int | None) -> tuple[Stage, ...]:
    spans, whole = tuple(starmap(range, pairwise(accumulate(layers, initial=on_edge or 0)))), on_edge is None
    return tuple(Stage(rank, spans[rank::pp], whole and rank == 0, whole and rank == pp - 1) for rank in range(pp))


@lru_cache(maxsize=1024)
def _leading(architecture: Architecture, layers: tuple[int, ...], pp: int, on_edge: int | None) -> tuple[Stage, ...]:
    leaders: dict[Stage, Counter[int]] = {}
    for stage in _stages(layers, pp, on_edge):
        own = Counter(architecture.pattern[layer] for span in stage.spans for layer in span)
        if stage.pp_rank == pp - 1 or not any(own <= earlier for earlier in leaders.values()):
            leaders[stage] = own
    return tuple(leaders)
