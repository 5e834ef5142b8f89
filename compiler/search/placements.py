"""The same roles on other devices: on fewer nodes, all together, or apart."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from distrl.compiler.estimate.regions import regions_of
from distrl.compiler.lower.vllm import with_sleep
from distrl.compiler.plan.placement import ProcessSet, Slice
from distrl.compiler.plan.plan import Plan
from distrl.compiler.search.auto import NoLegalLayout, OpenKeys, Search, resolve_auto
from distrl.compiler.search.options import Legal
from distrl.compiler.search.ranking import Choice, choice_of

MOST_NODES = 512  # that are tried beyond a pool's own


@dataclass(frozen=True)
class Placement:
    colocated: bool
    devices: dict[str, tuple[Slice, ...]]  # by role
    choice: Choice


def fewest_nodes(draft: Plan, open_keys: OpenKeys, legal: Legal, pool: str) -> tuple[int, Choice] | None:
    """The smallest size of the pool that stays under 80%. Slices of it keep their proportions."""
    keys = _with_dp(draft, open_keys)
    colocated = {name for region in regions_of(draft) if region.pool == pool for name in region.roles}
    for nodes in range(1, max(len(draft.pools[pool].nodes), MOST_NODES) + 1):
        if plan := _resized(draft, pool, nodes):
            try:
                search = Search(plan, keys, legal)
            except NoLegalLayout:
                continue
            if search.can_fit(colocated):
                return nodes, choice_of(search.draft_with(search.best()), keys)
    return None


def resizable_pools(draft: Plan) -> list[str]:
    """Those with a memory limit and equal nodes. An edge is as large as the site."""
    regions = regions_of(draft)
    edges = {region.pool for region in regions if any(member.on_edge for member in region.colocated)}
    used = dict.fromkeys(region.pool for region in regions if region.pool not in edges)
    return [name for name in used if draft.pools[name].memory_bytes and len(set(draft.pools[name].nodes)) == 1]


def placements(draft: Plan, open_keys: OpenKeys, legal: Legal) -> list[Placement]:
    """All roles on all their devices, then the best split.

    That is the spec's own, or one that sets the generators apart from the rest, or else the frozen roles.
    """
    roles = draft.model_roles
    devices = _joined(Slice(region.pool, region.start, region.stop) for region in regions_of(draft))
    apart = {name for name, role in roles.items() if role.generation}
    apart = apart or {name for name, role in roles.items() if not role.training}
    kinds = {(draft.pools[part.pool].device, draft.pools[part.pool].memory_bytes) for part in devices}
    pinned = any(role.edge for role in roles.values()) or any(data.stays_on for data in draft.data.values())
    if len(kinds) > 1 or pinned or len(apart) in (0, len(roles)):
        return []
    keys, total = _with_dp(draft, open_keys), ProcessSet(devices=devices).size

    def placed(colocated: bool, where: dict[str, tuple[Slice, ...]]) -> list[Placement]:
        sets = {name: ProcessSet(devices=slices) for name, slices in where.items()}
        # Roles on the same devices share their processes, which lets a generator use its policy's weights.
        owner = {name: next(other for other in where if where[other] == where[name]) for name in where}
        moved = {name: replace(role, processes=owner[name]) for name, role in roles.items()}
        try:
            plan = resolve_auto(with_sleep(replace(draft, process_sets=sets, roles=draft.roles | moved)), keys, legal)
        except NoLegalLayout:
            return []
        return [Placement(colocated, where, choice_of(plan, keys))]

    written = {name: draft.process_sets[role.processes].devices for name, role in roles.items()}
    splits = placed(False, written) if len(set(written.values())) > 1 else []
    for cut in _cuts(total, max(draft.pools[devices[0].pool].nodes)):
        first, second = _cut(devices, 0, cut), _cut(devices, cut, total)
        splits += placed(False, {name: second if name in apart else first for name in roles})
    splits.sort(key=lambda each: (each.choice.fullest.fraction > 1, each.choice.estimate.step_seconds))
    return placed(True, dict.fromkeys(roles, devices)) + splits[:1]


def _cuts(total: int, node: int) -> list[int]:
    """About a quarter, a half and three quarters; in whole nodes where there are enough."""
    unit = node if total >= 4 * node else 2 if total >= 8 else 1
    return sorted({round(total * quarters / 4 / unit) * unit for quarters in (1, 2, 3)} - {0, total})


def _cut(devices: tuple[Slice, ...], start: int, stop: int) -> tuple[Slice, ...]:
    parts, first = [], 0
    for part in devices:
        low, high = max(start - first, 0), min(stop - first, part.stop - part.start)
        if low < high:
            parts.append(Slice(part.pool, part.start + low, part.start + high))
        first += part.stop - part.start
    return tuple(parts)


def _joined(slices: Iterator[Slice]) -> tuple[Slice, ...]:
    joined: list[Slice] = []
    for part in slices:
        if joined and (joined[-1].pool, joined[-1].stop) == (part.pool, part.start):
            part = replace(part, start=joined.pop().start)
        joined.append(part)
    return tuple(joined)


def _with_dp(draft: Plan, open_keys: OpenKeys) -> OpenKeys:
    return {name: {*open_keys.get(name, ()), "dp"} for name in draft.model_roles}


def _resized(plan: Plan, pool: str, nodes: int) -> Plan | None:
    before = plan.pools[pool].nodes
    sets = {}
    for name, processes in plan.process_sets.items():
        slices = []
        for part in processes.devices:
            if part.pool == pool:
                if part.start * nodes % len(before) or part.stop * nodes % len(before):
                    return None
                part = Slice(pool, part.start * nodes // len(before), part.stop * nodes // len(before))
            slices.append(part)
        sets[name] = replace(processes, devices=tuple(slices))
    return replace(
        plan, pools=plan.pools | {pool: replace(plan.pools[pool], nodes=before[:1] * nodes)}, process_sets=sets
    )
