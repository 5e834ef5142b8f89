"""The memory of one role on one of its devices: at work, at rest, and on the host."""

from bisect import bisect_right
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from distrl.compiler.estimate.activations import layer_bytes, pass_bytes
from distrl.compiler.estimate.hardware import BYTES, Hardware
from distrl.compiler.estimate.parameters import Held, held_parameters, kv_width
from distrl.compiler.estimate.stages import Stage, layout_of
from distrl.compiler.estimate.workload import Job, Work, passes_of
from distrl.compiler.plan.estimates import Breakdown
from distrl.compiler.plan.model import Shape
from distrl.compiler.plan.paging import DECODE_ROWS, DRAW_ROWS, PREFILL_TOKENS, PREFIX_TOKENS
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import ModelRole
from distrl.compiler.plan.vllm_config import batch_limits


class State(NamedTuple):
    """What a rank keeps from one call to the next, wherever it lies."""

    weights: int
    gradients: int = 0
    masters: int = 0
    moments: int = 0


class Footprint(NamedTuple):
    working: dict[str, Breakdown]  # by call
    resting: Breakdown  # while another role works
    awake: Breakdown  # while it sends its weights
    host: int

    @property
    def peak(self) -> int:
        return max(self.awake.total, *(part.total for part in self.working.values()), 0)


def parameters_at(shape: Shape, role: ModelRole, stage: Stage) -> Held:
    return held_parameters(shape, role.kind, layout_of(role, stage), stage, role.lora.rank if role.lora else 0)


def synced_bytes(shape: Shape, role: ModelRole, stage: Stage) -> int:
    """What a sync brings to one rank of a generator."""
    if role.generation is None or role.generation.shares_weights_with:
        return 0
    held = parameters_at(shape, role, stage)
    return BYTES[role.dtype] * (held.adapters if role.lora else held.total)


def replicas(parallel: Parallel) -> tuple[int, int]:
    """How many ranks hold a copy of a dense parameter, and of an expert's."""
    dense = parallel.dp * parallel.cp
    return dense, max(1, dense * parallel.tp // (parallel.ep * parallel.expert_tp))


def state_of(shape: Shape, role: ModelRole, stage: Stage) -> State:
    held, size = parameters_at(shape, role, stage), BYTES[role.dtype]
    if role.generation and role.generation.shares_weights_with:
        return State(0)
    if role.training is None:
        return State(size * held.total)
    dense, expert = (held.adapters, 0) if role.training.lora else (held.dense, held.expert)
    copies = replicas(layout_of(role, stage)) if role.training.distributed_optimizer else (1, 1)
    owned = ceil(dense / copies[0]) + ceil(expert / copies[1])
    # Gradients are fp32. So are Adam's two moments, and the master copy of a 16-bit weight.
    return State(size * held.total, 4 * (dense + expert), 0 if size == 4 else 4 * owned, 8 * owned)


def cache_bytes(shape: Shape, role: ModelRole) -> int:
    """Of one token, on one rank."""
    return 2 * shape.layers * kv_width(shape, role.parallel.tp) * BYTES[role.dtype]


def rows_at_once(role: ModelRole, work: Work) -> int:
    """The full-length rows that one replica decodes together."""
    rows = ceil(work.rows / role.parallel.dp)
    most = batch_limits(role.generation, rows)[0] if role.generation and role.on_vllm else DECODE_ROWS
    counts = range(1, min(rows, most) + 1)
    return max(1, bisect_right(counts, role.generation.cache_tokens if role.generation else 0, key=work.cached))


def parked_bytes(role: ModelRole, state: State) -> tuple[int, int]:
    """The weights and the optimizer state that move to the host while other roles work."""
    optimizer = _optimizer_on_device(role, state) if "optimizer" in role.park else 0
    return state.weights if "weights" in role.park else 0, optimizer


def as_run_on(hardware: Hardware, role: ModelRole) -> ModelRole:
    """A CPU is its own host, so parking and offloading do nothing there."""
    if not hardware.is_cpu:
        return role
    return replace(role, park=(), training=role.training and replace(role.training, offload=()))


def footprint_of(job: Job, role: ModelRole, stage: Stage) -> Footprint:
    role = as_run_on(job.hardware_at(stage.on_edge), role)
    state = state_of(job.shape, role, stage)
    weights, optimizer = state.weights, _optimizer_on_device(role, state)
    awake = Breakdown(weights=weights, gradients=state.gradients, optimizer=optimizer)
    working, offloaded = {}, 0
    for work in job.works:
        if work.op == "sync":
            working[work.call] = awake
        elif work.op == "generate":
            working[work.call] = _generating(job, role, stage, work, weights)
        else:
            kept = pass_bytes(job, role, stage, work, passes_of(role, work))
            on_host = kept.saved if role.training and "activations" in role.training.offload else 0
            offloaded = max(offloaded, on_host)
            working[work.call] = Breakdown(
                weights=weights,
                gradients=state.gradients,
                optimizer=optimizer,
                activations=kept.saved - on_host + kept.working,
                logits=kept.logits,
            )
    parked_weights, parked_optimizer = parked_bytes(role, state)
    # A role that parks anything drops its gradients.
    resting = Breakdown(
        weights=weights - parked_weights,
        gradients=0 if role.park else state.gradients,
        optimizer=optimizer - parked_optimizer,
    )
    waiting = job.held_copies * synced_bytes(job.shape, role, stage)
    if role.on_vllm:  # it keeps what it is sent on the host, and so need not move that there to sleep
        waiting += synced_bytes(job.shape, role, stage) - (0 if role.lora else parked_weights)
    host = waiting + parked_weights + state.masters + state.moments - resting.optimizer + offloaded
    return Footprint(working, resting, awake, host)


def _optimizer_on_device(role: ModelRole, state: State) -> int:
    return state.masters + (0 if role.training and "optimizer" in role.training.offload else state.moments)


def _generating(job: Job, role: ModelRole, stage: Stage, work: Work, weights: int) -> Breakdown:
    shape, rows = job.shape, ceil(work.rows / role.parallel.dp)
    # One pool serves all of the role's calls.
    needs = (each.cached(ceil(each.rows / role.parallel.dp)) for each in job.works if each.op == "generate")
    tokens = min(role.generation.cache_tokens if role.generation else 0, max(needs))
    # A preempted row is prefilled again with its new tokens. A pass also copies the cached keys that it reads.
    prefill = min(
        PREFILL_TOKENS, work.tokens(rows) if tokens < work.cached(rows) else ceil(rows / work.group) * work.prompt
    )
    prefixes = min(max(PREFIX_TOKENS, work.length), tokens) * cache_bytes(shape, role) // shape.layers
    drawn = min(rows, DRAW_ROWS)
    if role.generation and role.on_vllm:  # it starts with a trial pass of its largest sizes
        drawn, prefill = batch_limits(role.generation, rows)
    return Breakdown(
        weights=weights,
        activations=int(max(prefill, min(rows, DECODE_ROWS)) * layer_bytes(job, role, stage)) + 2 * prefixes,
        # Sampling takes fp32 logits over the whole vocabulary, their softmax, and a sorted copy with its indices.
        logits=drawn * shape.vocab * 20,
        kv_cache=tokens * cache_bytes(shape, role),
    )
