"""The seconds of any call on a model role, by cause."""

from math import ceil

from distrl.compiler.estimate.footprint import as_run_on, parked_bytes, rows_at_once, state_of, synced_bytes
from distrl.compiler.estimate.hardware import BYTES, GLOO_BANDWIDTH
from distrl.compiler.estimate.kernels import LAUNCH_SECONDS, LAUNCHES_PER_LAYER, decode_time, head_time, layer_time
from distrl.compiler.estimate.passes import Parts, pass_seconds
from distrl.compiler.estimate.stages import leading_stages
from distrl.compiler.estimate.workload import Job, Work
from distrl.compiler.plan.paging import PREFILL_TOKENS
from distrl.compiler.plan.roles import ModelRole


def call_seconds(job: Job, role: ModelRole, work: Work) -> Parts:
    role = as_run_on(job.hardware, role)
    if work.op == "generate":
        parts = _generate(job, role, work)
    elif work.op == "sync":
        parts = _sync(job, role, work)
    else:
        parts = pass_seconds(job, role, work)
    if role.park and work.wakes:
        state = max((state_of(job.shape, role, stage) for stage in leading_stages(role)), key=lambda each: each.weights)
        moved = sum(parked_bytes(role, state))
        parts["park"] = 2 * moved / job.hardware.host_bandwidth
    return parts


def role_seconds(job: Job, role: ModelRole) -> Parts:
    """All that the role does in an average step."""
    total: Parts = {}
    for work in job.works:
        for cause, seconds in call_seconds(job, role, work).items():
            total[cause] = total.get(cause, 0.0) + work.share * seconds
    return total


def _generate(job: Job, role: ModelRole, work: Work) -> Parts:
    shape, parallel, hardware, size = job.shape, role.parallel, job.hardware, BYTES[role.dtype]
    rows, prompt = ceil(work.rows / parallel.dp), max(1, work.prompt)
    # A group's rows share one pass over their prompt.
    prompts = ceil(rows / work.group)
    passes = ceil(prompts / max(1, PREFILL_TOKENS // prompt))
    prefill = layer_time(shape, parallel, hardware, size, prompts / passes * prompt, prompt)
    waves = ceil(rows / rows_at_once(role, work))
    decode = decode_time(shape, parallel, hardware, size, rows / waves, prompt + work.targets / 2)
    sampling = head_time(shape, parallel.tp, hardware, size, rows / waves) + LAUNCH_SECONDS * LAUNCHES_PER_LAYER
    steps = waves * work.targets
    return {
        "prefill": passes * shape.layers * prefill.compute,
        "decode": steps * (shape.layers * decode.compute + sampling),
        "tp": shape.layers * (passes * prefill.tp + steps * decode.tp),
        "ep": shape.layers * (passes * prefill.ep + steps * decode.ep),
    }


def _sync(job: Job, role: ModelRole, work: Work) -> Parts:
    """Every rank of the generator receives its own shard, all at once."""
    weights = synced_bytes(job.shape, role, leading_stages(role)[0])
    if role.on_vllm and role.park:  # it shares its GPUs, and NCCL refuses two processes on one
        return {"sync": weights / job.hardware.host_bandwidth + weights / GLOO_BANDWIDTH}
    return {"sync": job.hardware.send(weights, work.near and job.hardware.node_size == 0) if weights else 0.0}
