"""Runs of devices that hold the same model roles."""

from itertools import pairwise
from typing import NamedTuple

from distrl.compiler.plan.plan import Plan


class ColocatedRole(NamedTuple):
    role: str
    on_edge: bool
    first_rank: int  # its rank on the region's first device


class Region(NamedTuple):
    pool: str
    start: int
    stop: int
    colocated: tuple[ColocatedRole, ...]

    @property
    def roles(self) -> set[str]:
        return {member.role for member in self.colocated}


def regions_of(plan: Plan) -> list[Region]:
    spans: dict[str, list[tuple[int, int, ColocatedRole]]] = {name: [] for name in plan.pools}
    for name, role in plan.model_roles.items():
        for on_edge, processes in enumerate([role.processes, *([role.edge.processes] if role.edge else [])]):
            rank = 0
            for part in plan.process_sets[processes].devices:
                spans[part.pool].append((part.start, part.stop, ColocatedRole(name, bool(on_edge), rank)))
                rank += part.stop - part.start
    regions = []
    for pool, held in spans.items():
        for start, stop in pairwise(sorted({bound for first, last, _ in held for bound in (first, last)})):
            colocated = tuple(
                ColocatedRole(member.role, member.on_edge, member.first_rank + start - first)
                for first, last, member in held
                if first <= start < last
            )
            if colocated:
                regions.append(Region(pool, start, stop, colocated))
    return regions
