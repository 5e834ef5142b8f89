"""Arithmetic on slices of pools."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from distrl.compiler.plan.placement import Pool, Slice
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import Deviceless, ModelRole


def joined(slices: Iterable[Slice]) -> tuple[Slice, ...]:
    """The same devices in the same order, in the fewest slices."""
    parts: list[Slice] = []
    for part in slices:
        if parts and (parts[-1].pool, parts[-1].stop) == (part.pool, part.start):
            part = Slice(part.pool, parts.pop().start, part.stop)
        parts.append(part)
    return tuple(parts)


def overlap(first: Slice, second: Slice) -> Slice | None:
    start, stop = max(first.start, second.start), min(first.stop, second.stop)
    return Slice(first.pool, start, stop) if first.pool == second.pool and start < stop else None


def describe(devices: Sequence[Slice], pools: Mapping[str, Pool]) -> str:
    return " + ".join(
        part.pool if part.stop - part.start == sum(pools[part.pool].nodes) else f"{part.pool}[{part.start}:{part.stop}]"
        for part in devices
    )


def node_borders(devices: Sequence[Slice], pools: Mapping[str, Pool]) -> Iterator[int]:
    """The ranks that are on another node than the rank before them."""
    rank, last = 0, None
    for part in devices:
        for node, (start, stop) in enumerate(pairwise(accumulate(pools[part.pool].nodes, initial=0))):
            if shared := overlap(part, Slice(part.pool, start, stop)):
                if last not in (None, (part.pool, node)):
                    yield rank
                rank, last = rank + shared.stop - shared.start, (part.pool, node)


def roles_by_devices(plan: Plan, pool: str) -> Iterator[tuple[Slice, list[str]]]:
    """Each run of a pool's devices that hold the same roles, with those roles."""
    held: list[tuple[str, Slice]] = []
    for name, role in plan.roles.items():
        sides = {} if isinstance(role, Deviceless) else {name: role.processes}
        if isinstance(role, ModelRole) and role.edge:
            sides[f"{name} (edge)"] = role.edge.processes
        for label, processes in sides.items():
            held += [(label, part) for part in plan.process_sets[processes].devices if part.pool == pool]
    cuts = {0, sum(plan.pools[pool].nodes), *(end for _, part in held for end in (part.start, part.stop))}
    for start, stop in pairwise(sorted(cuts)):
        run = Slice(pool, start, stop)
        yield run, [label for label, part in held if overlap(part, run)]
