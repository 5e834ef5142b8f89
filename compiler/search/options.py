"""The values that a role's open keys can take."""

from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from itertools import product
from math import ceil, inf, isqrt
from typing import Any

from distrl.compiler.estimate.footprint import cache_bytes, state_bytes
from distrl.compiler.estimate.workload import Job
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import ModelRole

# A role's layers under some sizes, or None where those are not legal for it.
Legal = Callable[[str, Parallel], tuple[int, ...] | None]
Changes = dict[str, Any]

SIZES = ("dp", "tp", "pp", "vpp", "cp", "ep", "expert_tp")
TRAINING_KEYS = ("recompute", "offload", "distributed_optimizer")

# Past these, a larger pass on one rank is no faster.
GPU_PASS_TOKENS = 16_384
CPU_PASS_TOKENS = 2048
# A CPU's memory has no stated limit, and is shared with everything else on the machine.
CPU_CACHE_BYTES = 2**30


def tunable_keys(job: Job, role: ModelRole) -> frozenset[str]:
    """The role's keys that are worth searching. A role that counts tokens goes on doing so."""
    if job.architecture.on_transformers and not role.on_vllm:
        of_training = ["recompute", "distributed_optimizer"] if role.training else []
        return frozenset(["dp", "park", *["micro_batch"] * bool(role.micro_batch), *of_training])
    keys = {"dp", "tp", "park", *(["ep"] if job.shape.experts else [])}
    if role.generation:
        return frozenset(keys | ({"expert_tp"} if role.on_vllm and job.shape.experts else set()))
    keys |= {"pp"} if role.edge else {"pp", "vpp", "cp"}
    if role.micro_batch:
        keys.add("micro_batch")
    return frozenset(keys | ({"recompute", "offload", "distributed_optimizer"} if role.training else set()))


def changed(role: ModelRole, changes: Changes) -> ModelRole:
    own = {key: value for key, value in changes.items() if key not in (*TRAINING_KEYS, "cache_tokens")}
    if role.training and (training := {key: changes[key] for key in TRAINING_KEYS if key in changes}):
        own["training"] = replace(role.training, **training)
    if role.generation and "cache_tokens" in changes:
        own["generation"] = replace(role.generation, cache_tokens=changes["cache_tokens"])
    return replace(role, **own)


def layouts(job: Job, role: ModelRole, keys: Set[str], devices: int, legal: Legal) -> Iterator[ModelRole]:
    """The role under each legal choice of its open sizes, the simplest first."""
    shape = job.shape

    def values(size: str, whole: int) -> list[int]:
        return _divisors(whole) if size in keys else [getattr(role.parallel, size)]

    for cp, pp, tp in product(values("cp", devices), values("pp", devices), values("tp", shape.heads)):
        dp, left = divmod(devices, tp * cp * pp)
        if left or ("dp" not in keys and dp != role.parallel.dp):
            continue
        # An uneven split that the spec gives has any number of stages.
        depths = range(1, max(1, shape.layers // pp) + 1) if "vpp" in keys else [role.parallel.vpp]
        experts = values("ep", shape.experts or 1), values("expert_tp", shape.ffn if shape.experts else 1)
        for vpp, ep, expert_tp in product(depths, *experts):
            if (dp * tp * cp) % (ep * expert_tp) == 0:
                parallel = Parallel(dp=dp, tp=tp, pp=pp, vpp=vpp, cp=cp, ep=ep, expert_tp=expert_tp)
                if (layers := legal(job.name, parallel)) is not None:
                    yield replace(role, parallel=parallel, layers=layers)


def budgets(job: Job, role: ModelRole, keys: Set[str]) -> list[Changes]:
    """Sizes for a pass, from the smallest."""
    works = [work for work in job.works if work.rows]
    row = max((work.row_tokens for work in works), default=1)
    rows = max((ceil(ceil(work.rows / work.updates) / role.parallel.dp) for work in works), default=1)
    ceiling = CPU_PASS_TOKENS if job.hardware.is_cpu else GPU_PASS_TOKENS * role.parallel.cp
    if "micro_batch" in keys:
        counts = _doublings(min(rows, max(1, 4 * ceiling // row)))
        return [{"micro_batch": count, "micro_tokens": None} for count in counts]
    if role.micro_batch is None and role.micro_tokens is None:
        counts = _doublings(min(rows, max(1, ceiling // row)))
        return [{"micro_tokens": count * row} for count in (counts[-1:] if role.generation else counts)]
    return [{}]


def pass_options(job: Job, role: ModelRole, keys: Set[str]) -> list[Changes]:
    """The choices that trade a pass's memory for time, from the leanest to the plainest and largest."""
    values: dict[str, list[Any]] = {"offload": [("activations",), ()], "recompute": ["full", "selective", "none"]}
    own = _open({"offload": [()], "recompute": ["full", "none"]} if job.architecture.on_transformers else values, keys)
    return [each | budget | cache for each, budget, cache in product(own, budgets(job, role, keys), _caches(job, role))]


def state_options(job: Job, role: ModelRole, keys: Set[str]) -> list[Changes]:
    """The choices of where weights and optimizer state are kept, from the plainest to the leanest."""
    parks = [(), ("optimizer",), ("weights",), ("weights", "optimizer")] if role.training else [(), ("weights",)]
    if role.on_vllm and job.shares_devices:  # it must sleep
        keys = keys - {"park"}
    values: dict[str, list[Any]] = {
        "offload": [(), ("optimizer",)] if "optimizer" in offloadable(job, role) else [()],
        "park": parks if any(work.wakes for work in job.works) else [()],
        "distributed_optimizer": [False, True],
    }
    return _open(values, keys)


def offloadable(job: Job, role: ModelRole) -> tuple[str, ...]:
    return role.training.offloadable if role.training and not job.architecture.on_transformers else ()


def joined(of_pass: Changes, of_state: Changes) -> Changes:
    offload = {"offload": of_pass["offload"] + of_state["offload"]} if "offload" in of_pass else {}
    return of_pass | of_state | offload


def _open(values: dict[str, list[Any]], keys: Set[str]) -> list[Changes]:
    wanted = [key for key in values if key in keys]
    return [dict(zip(wanted, picked, strict=True)) for picked in product(*(values[key] for key in wanted))]


def _caches(job: Job, role: ModelRole) -> list[Changes]:
    """Caches that take the largest call in one wave, in two, and so on."""
    if role.generation is None or role.generation.cache_tokens:
        return [{}]
    works = [work for work in job.works if work.op == "generate"]
    least = max((work.length for work in works), default=role.generation.max_new_tokens + 1)
    each = cache_bytes(job.architecture, role) + ceil(state_bytes(job.architecture, role) / least)
    most = CPU_CACHE_BYTES // each if job.hardware.is_cpu else inf
    sizes = {least}
    for work in works:
        rows = ceil(work.rows / role.parallel.dp)
        counts = {ceil(rows / waves) for waves in (1, 2, 3, 4, 5, 6, 8, 12)} | set(_doublings(ceil(rows / 16)))
        sizes |= {max(least, int(min(most, work.cached(count)))) for count in counts}
    return [{"cache_tokens": size} for size in sorted(sizes)]


def _doublings(most: int) -> list[int]:
    return [2**power for power in range((most - 1).bit_length())] + [most]


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
