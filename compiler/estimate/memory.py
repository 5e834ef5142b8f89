"""Memory for each device and phase, summed over the roles that share the device."""

from bisect import bisect_right
from dataclasses import fields, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from distrl.compiler.estimate.footprint import Footprint, footprint_of
from distrl.compiler.estimate.regions import ColocatedRole, Region, regions_of
from distrl.compiler.estimate.stages import Stage, edge_stages, stage_at
from distrl.compiler.estimate.workload import Job
from distrl.compiler.plan.calls import Sync
from distrl.compiler.plan.estimates import Breakdown, DeviceMemory, Phase
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import ModelRole


class MemoryUse(NamedTuple):
    devices: tuple[DeviceMemory, ...]
    host_bytes: dict[str, int]  # on each pool's fullest node

    @property
    def fraction(self) -> float:
        return max((usage.fraction for usage in self.devices), default=0.0)


def memory_of(plan: Plan, jobs: dict[str, Job]) -> MemoryUse:
    roles = plan.model_roles
    footprints: dict[tuple[str, Stage], Footprint] = {}
    devices = []
    host_runs: dict[str, list[tuple[int, int, int]]] = {}
    for region in regions_of(plan):
        pool = plan.pools[region.pool]
        usages = []
        for start, stop in pairwise(_stage_bounds(region, roles)):
            held = []
            for member in region.colocated:
                key = member.role, _stage_of(roles[member.role], member, start - region.start)
                if key not in footprints:
                    footprints[key] = footprint_of(jobs[member.role], roles[member.role], key[1])
                held.append((member.role, footprints[key]))
            usage = DeviceMemory(
                pool=region.pool,
                start=region.start,
                stop=region.stop,
                device=start,
                limit_bytes=pool.memory_bytes,
                phases=_phases(plan, held),
            )
            usages.append(usage)
            host = sum(footprint.host for _, footprint in held) + (usage.peak.total if pool.device == "cpu" else 0)
            host_runs.setdefault(region.pool, []).append((start, stop, host))
        by_call = zip(*(usage.phases for usage in usages), strict=True)
        phases = tuple(max(each, key=lambda phase: phase.total) for each in by_call)
        devices.append(replace(max(usages, key=lambda usage: usage.peak.total), phases=phases))
    host_bytes = {name: _fullest_node(plan.pools[name].nodes, runs) for name, runs in host_runs.items()}
    return MemoryUse(tuple(devices), host_bytes)


def _stage_bounds(region: Region, roles: dict[str, ModelRole]) -> list[int]:
    """The devices at which some role's pipeline stage changes. Those in between are alike."""
    bounds = {region.start, region.stop}
    for member in region.colocated:
        if not member.on_edge:
            parallel = roles[member.role].parallel
            width = parallel.world // parallel.pp
            bounds.update(range(region.start + -member.first_rank % width, region.stop, width))
    return sorted(bounds)


def _stage_of(role: ModelRole, member: ColocatedRole, offset: int) -> Stage:
    if member.on_edge:
        return edge_stages(role)[0]
    return stage_at(role, (member.first_rank + offset) * role.parallel.pp // role.parallel.world)


def _phases(plan: Plan, held: list[tuple[str, Footprint]]) -> tuple[Phase, ...]:
    phases = []
    for call in plan.calls:
        if worker := next((name for name, footprint in held if call.id in footprint.working), None):
            source = call.source if isinstance(call, Sync) else None
            parts = [
                (name, footprint.working.get(call.id, footprint.awake if name == source else footprint.resting))
                for name, footprint in held
            ]
            phases.append(Phase(call=call.id, role=worker, held=_by_role(parts)))
    at_rest = [(name, footprint.awake) for name, footprint in held]
    return tuple(phases) or (Phase(call="start", role=held[0][0], held=_by_role(at_rest)),)


def _by_role(parts: list[tuple[str, Breakdown]]) -> dict[str, Breakdown]:
    """A role is on a device twice when its edge shares that device."""
    joined: dict[str, Breakdown] = {}
    for name, part in parts:
        if other := joined.get(name):
            part = Breakdown(
                **{each.name: getattr(part, each.name) + getattr(other, each.name) for each in fields(part)}
            )
        joined[name] = part
    return joined


def _fullest_node(nodes: tuple[int, ...], runs: list[tuple[int, int, int]]) -> int:
    """`runs` are (first device, end, bytes of each). The fullest node is at the end of one, or its widest."""
    firsts = list(accumulate(nodes, initial=0))
    suspects = set()
    for start, stop, _ in runs:
        first, last = bisect_right(firsts, start) - 1, bisect_right(firsts, stop - 1) - 1
        suspects |= {first, last, max(range(first + 1, last), key=nodes.__getitem__, default=first)}
    return max(
        sum(each * max(0, min(stop, firsts[node + 1]) - max(start, firsts[node])) for start, stop, each in runs)
        for node in suspects
    )
