"""Writes the estimates of memory and time into a plan."""

from dataclasses import replace

from distrl.compiler.estimate.edge_time import waits_of
from distrl.compiler.estimate.memory import memory_of
from distrl.compiler.estimate.passes import link_bytes
from distrl.compiler.estimate.regions import regions_of
from distrl.compiler.estimate.step_time import call_times, model_flops, step_seconds
from distrl.compiler.estimate.workload import Job, jobs_of
from distrl.compiler.plan.calls import Train
from distrl.compiler.plan.estimates import CallTime, Estimate, Link, Memory
from distrl.compiler.plan.plan import Plan


def with_estimates(plan: Plan) -> Plan:
    estimate = estimate_of(plan)
    roles = dict(plan.roles)
    for name, role in plan.model_roles.items():
        peak = max(usage.peak.total for usage in estimate.devices if name in usage.roles)
        roles[name] = replace(role, memory=Memory(peak_bytes=peak))
    return replace(plan, roles=roles, estimate=estimate)


def estimate_of(plan: Plan) -> Estimate:
    jobs = jobs_of(plan)
    memory, times = memory_of(plan, jobs), call_times(plan, jobs)
    seconds = step_seconds(plan, times)
    return Estimate(
        step_seconds=seconds,
        tokens_per_second=_trained_tokens(plan, times) / seconds if seconds else 0.0,
        utilisation=_utilisation(plan, jobs, seconds) if seconds else 0.0,
        calls=times,
        devices=memory.devices,
        host_bytes=memory.host_bytes,
        links=_links(plan, jobs, times),
    )


def _trained_tokens(plan: Plan, times: tuple[CallTime, ...]) -> float:
    """Rows that two roles train on count once."""
    rows_of = {call.id: call.rows for call in plan.calls if isinstance(call, Train)}
    tokens: dict[str, float] = {}
    for time in times:
        if rows := rows_of.get(time.call):
            tokens[rows] = max(tokens.get(rows, 0.0), time.share * time.tokens)
    return sum(tokens.values())


def _utilisation(plan: Plan, jobs: dict[str, Job], seconds: float) -> float:
    roles = plan.model_roles
    done = sum(work.share * model_flops(job, roles[name], work) for name, job in jobs.items() for work in job.works)
    rated = sum(
        (region.stop - region.start) * max(jobs[each.role].hardware_at(each.on_edge).flops for each in region.colocated)
        for region in regions_of(plan)
    )
    return done / (seconds * rated)


def _links(plan: Plan, jobs: dict[str, Job], times: tuple[CallTime, ...]) -> dict[str, Link]:
    links = {}
    for name, role in plan.model_roles.items():
        own = [time for time in times if time.role == name]
        if role.edge and own:
            job, seconds = jobs[name], sum(time.seconds for time in own)
            waits = sum(time.parts.get(cause, 0.0) for time in own for cause in ("bubble", "edge", "link"))
            alone = sum(it.updates * it.epochs * waits_of(job, role, role.edge, it).one_at_a_time for it in job.works)
            links[name] = Link(
                bytes_per_step=int(sum(work.share * link_bytes(job, role, work) for work in job.works)),
                bubble=waits / seconds,
                speed_up=(seconds - waits + alone) / seconds,
            )
    return links
