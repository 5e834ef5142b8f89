"""Changes that make a full device fit, each estimated again before it is offered."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from distrl.compiler.estimate.annotate import estimate_of
from distrl.compiler.estimate.describe import gib
from distrl.compiler.estimate.workload import Job, jobs_of
from distrl.compiler.lower.sharing import with_shared_weights
from distrl.compiler.plan.estimates import COMFORTABLE, DeviceMemory
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import ModelRole
from distrl.compiler.search.auto import NoLegalLayout, resolve_auto
from distrl.compiler.search.budgets import fill_budgets
from distrl.compiler.search.options import SIZES, Changes, Legal, changed, layouts, offloadable, tunable_keys
from distrl.compiler.search.settings import settings_of

Move = tuple[str, Changes]
_MOVES_IN_PAIRS = 8


@dataclass(frozen=True)
class Remedy:
    settings: dict[str, str]  # as `--set` takes them; dp is left to follow from the other sizes
    peak_bytes: int
    fraction: float
    step_seconds: float

    @property
    def text(self) -> str:
        return f"{' and '.join(f'{key} = {value}' for key, value in self.settings.items())} ({gib(self.peak_bytes)})"


def remedies(draft: Plan, usage: DeviceMemory, legal: Legal, limit: int = 3) -> list[Remedy]:
    """The fewest changes that get under 80%, the fastest first. Failing that, those that mend an overflow."""
    jobs = jobs_of(draft)
    moves = [(name, each) for name in usage.roles for each in _moves(draft, jobs[name], draft.model_roles[name], legal)]
    tried = [_outcome(draft, usage, _moved(draft, [move])) for move in moves]
    if not any(each.fraction <= COMFORTABLE for each in tried):
        strongest = [move for _, move in sorted(zip(tried, moves, strict=True), key=lambda pair: pair[0].peak_bytes)]
        for first, second in combinations(strongest[:_MOVES_IN_PAIRS], 2):
            if first[0] != second[0] or first[1].keys().isdisjoint(second[1]):
                tried.append(_outcome(draft, usage, _moved(draft, [first, second])))
    if not any(each.fraction <= COMFORTABLE for each in tried):
        tried += _searched(draft, usage, legal)
    fitting = [each for each in tried if each.fraction <= COMFORTABLE]
    if not fitting and usage.fraction > 1:
        fitting = [each for each in tried if each.fraction <= 1]
    by_keys: dict[frozenset[str], Remedy] = {}
    for each in sorted(fitting, key=lambda each: each.step_seconds):
        by_keys.setdefault(frozenset(each.settings), each)
    return list(by_keys.values())[:limit]


def _moves(plan: Plan, job: Job, role: ModelRole, legal: Legal) -> Iterator[Changes]:
    if training := role.training:
        if not training.distributed_optimizer:
            yield {"distributed_optimizer": True}
        if training.recompute != "full":
            yield {"recompute": "full"}
        for kept in sorted(set(offloadable(job, role)).difference(training.offload)):
            yield {"offload": tuple(sorted({*training.offload, kept}))}
    everything = ("weights", "optimizer") if training else ("weights",)
    if any(work.wakes for work in job.works) and len(role.park) < len(everything):
        yield {"park": everything}
    row = max((work.row_tokens for work in job.works), default=1)
    cache = role.generation.cache_tokens if role.generation else None
    for key, value, least in (
        ("micro_batch", role.micro_batch, 1),
        ("micro_tokens", role.micro_tokens, row),
        ("cache_tokens", cache, row),
    ):
        if value and value > least:
            yield from ({key: each} for each in sorted({max(least, value // 2), max(least, value // 4), least}))
    for size in sorted(tunable_keys(job, role).intersection(SIZES) - {"dp", "vpp"}):
        others = layouts(job, role, {"dp", size}, plan.process_sets[role.processes].size, legal)
        larger = [each for each in others if getattr(each.parallel, size) > getattr(role.parallel, size)]
        yield from ({"parallel": each.parallel, "layers": each.layers} for each in larger[:3])


def _moved(plan: Plan, moves: list[Move]) -> Plan:
    roles = plan.model_roles
    for name, changes in moves:
        roles[name] = changed(roles[name], changes)
    return replace(plan, roles=plan.roles | roles)


def _searched(draft: Plan, usage: DeviceMemory, legal: Legal) -> list[Remedy]:
    jobs = jobs_of(draft)
    keys = {name: tunable_keys(jobs[name], draft.model_roles[name]) for name in usage.roles}
    try:
        return [_outcome(draft, usage, resolve_auto(draft, keys, legal))]
    except NoLegalLayout:
        return []


def _outcome(draft: Plan, usage: DeviceMemory, plan: Plan) -> Remedy:
    estimate = estimate_of(fill_budgets(with_shared_weights(plan)))
    after = max(
        (each for each in estimate.devices if not set(each.roles).isdisjoint(usage.roles)),
        key=lambda each: each.fraction,
    )
    settings: dict[str, str] = {}
    for name, role in plan.model_roles.items():
        before = settings_of(name, draft.model_roles[name])
        settings |= {key: value for key, value in settings_of(name, role).items() if before.get(key) != value}
        settings.pop(f"{name}.parallel.dp", None)
    return Remedy(settings, after.peak.total, after.fraction, estimate.step_seconds)
