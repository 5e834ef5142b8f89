"""The seconds of a whole step: calls add up on shared devices, and overlap on separate ones."""

from collections.abc import Mapping

from distrl.compiler.estimate.call_time import call_seconds
from distrl.compiler.estimate.kernels import forward_flops
from distrl.compiler.estimate.parameters import has_vocabulary_head
from distrl.compiler.estimate.regions import regions_of
from distrl.compiler.estimate.workload import Job, Work
from distrl.compiler.plan.calls import Sync
from distrl.compiler.plan.estimates import CallTime
from distrl.compiler.plan.graph import inputs_of, role_of
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import ModelRole

_SETTLING_STEPS = 4


def call_times(plan: Plan, jobs: Mapping[str, Job]) -> tuple[CallTime, ...]:
    times = {}
    for name, role in plan.model_roles.items():
        job = jobs[name]
        for work in job.works:
            parts = {cause: seconds for cause, seconds in call_seconds(job, role, work).items() if seconds}
            parts = {cause: seconds / work.batches for cause, seconds in parts.items()}
            seconds = sum(parts.values())
            times[work.call] = CallTime(
                call=work.call,
                role=name,
                share=work.share,
                parts=parts,
                tokens=work.rows
                // work.batches
                * work.sequences
                * (work.targets if work.op == "generate" else work.length),
                utilisation=model_flops(job, role, work) / (seconds * rated_flops(job, role)) if seconds else 0.0,
            )
    return tuple(times[call.id] for call in plan.calls if call.id in times)


def model_flops(job: Job, role: ModelRole, work: Work) -> float:
    logits = work.rows * work.sequences * work.targets if has_vocabulary_head(role.kind) else 0
    forward = forward_flops(job.architecture, work.tokens(work.rows), work.keys, logits)
    passes = (2 if role.training.lora else 3) if role.training and work.op == "train" else 1
    return work.epochs * passes * forward / work.batches


def rated_flops(job: Job, role: ModelRole) -> float:
    edge = role.edge.parallel.world * job.hardware_at(True).flops if role.edge else 0.0
    return role.parallel.world * job.hardware.flops + edge


def step_seconds(plan: Plan, times: tuple[CallTime, ...]) -> float:
    """The steady pace of the plan's calls, each taking its average time, started as soon as the global order allows."""
    seconds = {time.call: time.share * time.seconds for time in times}
    regions = regions_of(plan)
    needs: list[tuple[str, tuple[str, ...], list[int]]] = []
    for call in plan.calls:
        roles = {role_of(call), call.source if isinstance(call, Sync) else None}
        used = [index for index, region in enumerate(regions) if roles & region.roles]
        if isinstance(call, Sync) and call.stream:  # both ends pause for it, and neither waits for the other
            needs += [(call.id, (), [index]) for index in used]
            continue
        needs.append((call.id, inputs_of(call), used if call.id in seconds else []))
    free = [0.0] * len(regions)
    ends = []
    for _ in range(2 * _SETTLING_STEPS):
        done: dict[str, float] = {}
        for call_id, inputs, used in needs:
            start = max((*(done.get(each, 0.0) for each in inputs), *(free[index] for index in used)), default=0.0)
            done[call_id] = start + seconds.get(call_id, 0.0)
            for index in used:
                free[index] = done[call_id]
        ends.append(max(free, default=0.0))
    return (ends[-1] - ends[_SETTLING_STEPS - 1]) / _SETTLING_STEPS
