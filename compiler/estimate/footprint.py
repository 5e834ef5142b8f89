"""The memory of one role on one of its devices: at work, at rest, and on the host."""

from bisect import bisect_right
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from distrl.compiler.cost.base import Rank
from distrl.compiler.cost.layers import layer_costs
from distrl.compiler.estimate.activations import pass_bytes
from distrl.compiler.estimate.hardware import BYTES, Hardware
from distrl.compiler.estimate.layer_memory import LayerMemory, replayed_bytes
from distrl.compiler.estimate.parameters import Held, held_parameters, largest_matrix
from distrl.compiler.estimate.stages import Stage, layout_of
from distrl.compiler.estimate.workload import Job, Work, passes_of
from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.estimates import Breakdown
from distrl.compiler.plan.kernels import ADAM_LANES, ADAM_PIECE, MUON_ROUND
from distrl.compiler.plan.paging import (
    DECODE_ROWS,
    DRAW_ROWS,
    PREFILL_TOKENS,
    PREFIX_TOKENS,
    SYNC_BUCKET_BYTES,
    decodes_in_graphs,
    pages_for,
)
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import ModelRole
from distrl.compiler.plan.vllm_config import BLOCK_TOKENS, batch_limits

# On a GPU: cuBLAS's workspace, the padding of Megatron's buffers, and small tensors.
SMALL_BYTES = 48 * 2**20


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
    state: int  # its weights, gradients and optimizer, when all are on the device
    host: int

    @property
    def peak(self) -> int:
        return max(self.awake.total, *(part.total for part in self.working.values()), 0)


def parameters_at(architecture: Architecture, role: ModelRole, stage: Stage) -> Held:
    return held_parameters(architecture, role.kind, layout_of(role, stage), stage, role.lora.rank if role.lora else 0)


def synced_bytes(architecture: Architecture, role: ModelRole, stage: Stage) -> int:
    """What a sync brings to one rank of a generator or a reference."""
    if role.generation.shares_weights_with if role.generation else not role.following:
        return 0
    held = parameters_at(architecture, role, stage)
    return BYTES[role.dtype] * (held.adapters if role.lora else held.total)


def replicas(parallel: Parallel) -> tuple[int, int]:
    """How many ranks hold a copy of a dense parameter, and of an expert's."""
    dense = parallel.dp * parallel.cp
    return dense, max(1, dense * parallel.tp // (parallel.ep * parallel.expert_tp))


def uses_fsdp(architecture: Architecture, role: ModelRole) -> bool:
    return architecture.on_transformers and role.shards_weights


def state_of(architecture: Architecture, role: ModelRole, stage: Stage) -> State:
    held, size = parameters_at(architecture, role, stage), BYTES[role.dtype]
    if role.generation and role.generation.shares_weights_with:
        return State(0)
    if role.training is None:
        return State(size * held.total)
    dense, expert = (held.adapters, 0) if role.training.lora else (held.dense, held.expert)
    if uses_fsdp(architecture, role):  # a trained shard is its own fp32 master
        owned, frozen = (ceil(it / role.parallel.dp) for it in (dense + expert, held.total - dense - expert))
        return State(4 * owned + size * frozen, 4 * owned, 0, 8 * owned)
    copies = replicas(layout_of(role, stage)) if role.training.distributed_optimizer else (1, 1)
    owned = ceil(dense / copies[0]) + ceil(expert / copies[1])
    # Muon keeps one moment. Of the parameters that are left to Adam, one rank's share can have all.
    with_adam = min(owned, 0 if role.training.lora else held.outside) if role.training.uses_muon else owned
    # Gradients are fp32. So are Adam's two moments, and the master copy of a 16-bit weight.
    return State(size * held.total, 4 * (dense + expert), 0 if size == 4 else 4 * owned, 4 * (owned + with_adam))


def cache_bytes(architecture: Architecture, role: ModelRole) -> int:
    """Of one token, on one rank."""
    layers = layer_costs(architecture, Rank(role.parallel, size=BYTES[role.dtype]))
    return sum(each.times * each.mixer.cached for each in layers) + replayed_bytes(architecture, role)


def state_bytes(architecture: Architecture, role: ModelRole) -> int:
    """Of one row's recurrent state, on one rank."""
    layers = layer_costs(architecture, Rank(role.parallel, size=BYTES[role.dtype]))
    return sum(each.times * each.mixer.state for each in layers)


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
    hardware = job.hardware_at(stage.on_edge)
    role = as_run_on(hardware, role)
    state, small = state_of(job.architecture, role, stage), 0 if hardware.is_cpu else SMALL_BYTES
    weights, optimizer = state.weights, _optimizer_on_device(role, state)
    parked_weights, parked_optimizer = parked_bytes(role, state)
    graphs = _graph_bytes(job, role, stage)
    # A role that parks anything drops its gradients.
    resting = Breakdown(
        weights=weights - parked_weights,
        gradients=0 if role.park else state.gradients,
        optimizer=optimizer - parked_optimizer,
        activations=graphs,
    )
    awake = replace(resting, weights=weights, activations=graphs + (0 if hardware.is_cpu else SYNC_BUCKET_BYTES))
    working, offloaded = {}, 0
    for work in job.works:
        if work.op == "sync":
            working[work.call] = awake
        elif work.op == "generate":
            working[work.call] = _generating(job, role, stage, work, weights, graphs + small)
        else:
            kept = pass_bytes(job, role, stage, work, passes_of(role, work))
            offload = role.training.offload if role.training and work.op == "train" else ()
            on_host = kept.saved if "activations" in offload else 0
            offloaded = max(offloaded, on_host)
            update = _update_bytes(job, role, state) if work.op == "train" else 0
            gathered = _gathered(job.architecture, role, stage, work.op == "train")
            asleep = work.op != "train" and work.wakes  # a pass without gradients wakes the weights alone
            working[work.call] = Breakdown(
                weights=weights + gathered.weights,
                gradients=(resting.gradients if asleep else state.gradients) + gathered.gradients,
                optimizer=resting.optimizer if asleep else optimizer,
                activations=max(kept.saved - on_host + kept.working, update - kept.logits) + small,
                logits=kept.logits,
            )
    waiting = job.held_copies * synced_bytes(job.architecture, role, stage)
    if role.on_vllm:  # it keeps what it is sent on the host, and so need not move that there to sleep
        waiting += synced_bytes(job.architecture, role, stage) - (0 if role.lora else parked_weights)
    if role.following and role.following.averages:
        waiting += synced_bytes(job.architecture, role, stage) // BYTES[role.dtype] * 4
    host = waiting + parked_weights + state.masters + state.moments - resting.optimizer + offloaded
    return Footprint(working, resting, awake, weights + state.gradients + optimizer, host)


def _gathered(architecture: Architecture, role: ModelRole, stage: Stage, trains: bool) -> State:
    """FSDP2 holds these whole: what is outside the layers, the layer at work, and the next one as it arrives."""
    if not uses_fsdp(architecture, role):
        return State(0)
    outside, size = parameters_at(architecture, role, stage).outside, BYTES[role.dtype]
    layer = max(
        it.mixer.parameters + it.feed_forward.parameters + it.feed_forward.expert_parameters
        for it in layer_costs(architecture, Rank())
    )
    # A whole gradient is copied to fp32 to be reduced.
    gradients = (size + 4) * (outside + layer) if trains and not role.lora else 0
    return State(size * (outside + 2 * layer), gradients)


def _optimizer_on_device(role: ModelRole, state: State) -> int:
    return 0 if role.training and "optimizer" in role.training.offload else state.masters + state.moments


def _update_bytes(job: Job, role: ModelRole, state: State) -> int:
    """What the optimizer's step needs beside its state."""
    assert role.training is not None
    if role.training.uses_muon:  # two buffers in fp32, and the iteration's five matrices
        values = min(MUON_ROUND, state.gradients) if role.lora else max(MUON_ROUND, largest_matrix(job.architecture))
        return values * (8 + 5 * (2 if role.dtype == "bf16" else 4))
    return ADAM_LANES * min(12 * ADAM_PIECE, state.moments * 3 // 2) if "optimizer" in role.training.offload else 0


def _graph_bytes(job: Job, role: ModelRole, stage: Stage) -> int:
    """CUDA graphs keep the memory of their largest pass, and each its output, even while other roles work."""
    if not role.generation or role.on_vllm or not decodes_in_graphs(job.kernels(role), job.architecture, role.parallel):
        return 0
    rows = min(DECODE_ROWS, 1.5 * max((ceil(work.rows / role.parallel.dp) for work in job.works), default=0))
    layer, page_table = LayerMemory(job, role, stage), 4 * DECODE_ROWS * pages_for(job.shape.context)
    workspace = max(each.mixer.decoding_workspace(ceil(rows), 0) for each in layer.costs)
    return int(rows * (layer.forward + 4 * layer.hidden) + workspace) + page_table


def _vllm_row_bytes(layer: LayerMemory, length: int) -> int:
    """Its pages all have one size, which holds a layer's state. A row keeps two states, to cache its prefix."""
    state, token = max(it.mixer.state for it in layer.costs), max(it.mixer.cached for it in layer.costs) or 1
    block = ceil(state / token / BLOCK_TOKENS) * BLOCK_TOKENS
    return block * token * sum(it.times * (2 if it.mixer.state else ceil(length / block)) for it in layer.costs)


def _generating(job: Job, role: ModelRole, stage: Stage, work: Work, weights: int, others: int) -> Breakdown:
    shape, generation, rows = job.shape, role.generation, ceil(work.rows / role.parallel.dp)
    assert generation is not None
    layer, each = LayerMemory(job, role, stage), cache_bytes(job.architecture, role)
    # One pool serves all of the role's calls.
    needs = (other.cached(ceil(other.rows / role.parallel.dp)) for other in job.works if other.op == "generate")
    tokens = min(generation.cache_tokens, max(needs))
    # A preempted row is prefilled again with its new tokens. A pass also copies the cached keys that it reads.
    prefill = min(PREFILL_TOKENS, tokens, work.tokens(rows))
    earlier = min(max(PREFIX_TOKENS, work.length), rows * work.length)
    drawn = min(rows, DRAW_ROWS)
    if role.on_vllm:  # it starts with a trial pass of its largest sizes
        drawn, prefill = batch_limits(generation, rows)
    decoded, passing = min(rows, DECODE_ROWS), 0.0
    for kind in layer.costs:
        own = max(prefill, decoded) * (layer.forward_of(kind) + layer.tables)
        own += kind.mixer.prefill_workspace(prefill, earlier, min(rows, prefill), work.length)
        passing = max(passing, own, kind.mixer.decoding_workspace(decoded, work.length))
    # Sampling takes fp32 logits over the whole vocabulary and their softmax. A nucleus sorts them, with indices.
    logits = drawn * shape.vocab * (32 if work.sorts else 20 if role.on_vllm else 14)
    states = max(rows_at_once(role, other) for other in job.works if other.op == "generate")
    cache = tokens * each + (states + 1) * state_bytes(job.architecture, role)
    if role.on_vllm and job.architecture.is_recurrent:
        longest = max(other.length for other in job.works if other.op == "generate")
        cache = (states + 1) * _vllm_row_bytes(layer, longest)
    # The two are not there together.
    working = max(passing - logits, prefill * layer.hidden)
    return Breakdown(weights=weights, activations=int(working) + others, logits=logits, kv_cache=cache)
