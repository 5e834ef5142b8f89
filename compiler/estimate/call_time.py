"""The seconds of any call on a model role, by cause."""

from math import ceil

from distrl.compiler.estimate.footprint import as_run_on, parked_bytes, rows_at_once, state_of, synced_bytes
from distrl.compiler.estimate.hardware import GLOO_BANDWIDTH
from distrl.compiler.estimate.kernels import decode_time, head_time, layer_time
from distrl.compiler.estimate.passes import Parts, pass_seconds
from distrl.compiler.estimate.stages import leading_stages, stage_at
from distrl.compiler.estimate.workload import Job, Work
from distrl.compiler.plan.devices import LAUNCH_SECONDS
from distrl.compiler.plan.kernels import Kernels
from distrl.compiler.plan.paging import PREFILL_TOKENS, decodes_in_graphs
from distrl.compiler.plan.roles import ModelRole

SAMPLING_BYTES = 36  # of traffic for each logit
SAMPLING_SECONDS = 50 * LAUNCH_SECONDS  # to launch a decoding step's draws
SCHEDULING_SECONDS = 1e-6  # of Python for each sampled token, while the device waits


def call_seconds(job: Job, role: ModelRole, work: Work) -> Parts:
    role = as_run_on(job.hardware, role)
    if work.op == "generate":
        parts = _generate(job, role, work)
    elif work.op == "sync":
        parts = _sync(job, role, work)
    else:
        parts = pass_seconds(job, role, work)
    if role.park and work.wakes:
        stages = leading_stages(job.architecture, role)
        state = max((state_of(job.architecture, role, stage) for stage in stages), key=lambda each: each.weights)
        weights, optimizer = parked_bytes(role, state)
        # Weights go back only when they have changed. The optimizer's state arrives behind the passes.
        moved = 2 * weights + optimizer if work.op == "train" else weights * (2 if work.op == "sync" else 1)
        parts["park"] = moved / job.hardware.host_bandwidth
    return parts


def role_seconds(job: Job, role: ModelRole) -> Parts:
    """All that the role does in an average step."""
    total: Parts = {}
    for work in job.works:
        for cause, seconds in call_seconds(job, role, work).items():
            total[cause] = total.get(cause, 0.0) + work.share * seconds
    return total


def _generate(job: Job, role: ModelRole, work: Work) -> Parts:
    setting = job.setting(role)
    shape, parallel, hardware = job.shape, role.parallel, job.hardware
    in_graph = decodes_in_graphs(setting.rank.kernels, job.architecture, parallel)
    if role.generation and role.on_vllm and not hardware.is_cpu:  # it has its own kernels for every GPU
        kernels = Kernels(varlen_attention=True, fused=True, grouped_experts=True)
        setting = setting._replace(rank=setting.rank._replace(kernels=kernels))
        in_graph = not role.generation.vllm.get("enforce_eager")
    rows, prompt = ceil(work.rows / parallel.dp), max(1, work.prompt)
    # A group's rows share one pass over their prompt.
    tokens = ceil(rows / work.group) * prompt
    passes = ceil(tokens / PREFILL_TOKENS)
    prefill = layer_time(setting, tokens / passes, prompt / 2)
    waves = ceil(rows / rows_at_once(role, work))
    together, steps = rows / waves, waves * work.targets
    decode = decode_time(setting, together, prompt + work.targets / 2, in_graph)
    sampling = head_time(setting, together) + SAMPLING_BYTES * together * shape.vocab / hardware.memory_bandwidth
    step = max(shape.layers * decode.compute + sampling, shape.layers * decode.host + SAMPLING_SECONDS)
    logits = hardware.gather(together * shape.vocab * setting.rank.size, parallel.tp, 1)
    return {
        "prefill": passes * shape.layers * prefill.compute,
        "decode": steps * (step + together * SCHEDULING_SECONDS),
        "tp": shape.layers * (passes * prefill.tp + steps * decode.tp) + steps * logits,
        "ep": shape.layers * (passes * prefill.ep + steps * decode.ep),
    }


def _sync(job: Job, role: ModelRole, work: Work) -> Parts:
    """Every rank of the generator receives its own shard, all at once."""
    weights = synced_bytes(job.architecture, role, stage_at(role, 0))
    if role.on_vllm and work.near and not job.hardware.is_cpu:  # NCCL refuses two processes on one GPU
        return {"sync": weights / job.hardware.host_bandwidth + weights / GLOO_BANDWIDTH}
    return {"sync": job.hardware.send(weights, work.near and job.hardware.node_size == 0) if weights else 0.0}
