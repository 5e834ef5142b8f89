"""The bytes that a pass keeps on one rank, counted from the tensors that the engine's operations save."""

from typing import NamedTuple

from distrl.compiler.edge.timing import in_flight
from distrl.compiler.estimate.hardware import BYTES
from distrl.compiler.estimate.parameters import has_vocabulary_head, kv_width, local_vocab, qkv_width, up_width
from distrl.compiler.estimate.stages import Stage, layout_of
from distrl.compiler.estimate.workload import Job, Passes, Work
from distrl.compiler.plan.edge_schedule import EDGE
from distrl.compiler.plan.paging import LOGIT_ROWS
from distrl.compiler.plan.roles import ModelRole


class PassBytes(NamedTuple):
    saved: int  # what autograd holds for the backward passes that are still to come
    working: int  # of the head, or of the one layer that runs where `saved` does not count it
    logits: int


def pass_bytes(job: Job, role: ModelRole, stage: Stage, work: Work, passes: Passes) -> PassBytes:
    shape, parallel, size = job.shape, layout_of(role, stage), BYTES[role.dtype]
    tokens, targets = passes.most_tokens / parallel.cp, passes.most_targets / parallel.cp
    training = role.training if work.op == "train" else None
    layer = int(tokens * layer_bytes(job, role, stage))
    logits = 0.0
    if stage.head and has_vocabulary_head(role.kind):
        # They are kept in fp32, beside either their 16-bit form or the weights that entropy needs.
        each = 4 * work.temperatures + (4 if work.entropy else size % 4)
        logits = (targets if training else min(targets, LOGIT_ROWS)) * local_vocab(shape, parallel.tp) * each
    if training is None:
        return PassBytes(0, layer, int(logits))
    saved = tokens * kept_bytes(job, role, stage) * _layers_in_flight(job, role, stage, passes.number)
    head = 0.0
    if stage.head:
        head = tokens * _norm_bytes(job, stage, size, shape.hidden) / parallel.tp
        head += targets * shape.hidden * (size if has_vocabulary_head(role.kind) else 4)
    # The head has let go of its tensors by the time that a layer is recomputed or fetched.
    one_at_a_time = training.recompute == "full" or "activations" in training.offload
    return PassBytes(int(saved), int(max(head, layer) if one_at_a_time else head), int(logits))


def kept_bytes(job: Job, role: ModelRole, stage: Stage) -> float:
    """What one layer keeps of a token until its backward pass, under the role's recomputation."""
    recompute = role.training.recompute if role.training else "none"
    if recompute == "full":
        return BYTES[role.dtype] * job.shape.hidden / layout_of(role, stage).tp
    return layer_bytes(job, role, stage, recompute == "selective")


def layer_bytes(job: Job, role: ModelRole, stage: Stage, selective: bool = False) -> float:
    """What one layer saves for one of a rank's tokens. Sequence parallelism divides the norms' share by tp too."""
    shape, parallel, size = job.shape, layout_of(role, stage), BYTES[role.dtype]
    tp = parallel.tp
    queries, keys = shape.heads * shape.head_size / tp, kv_width(shape, tp)
    # Each norm's own tensors, and its output, which the next projection saves.
    total = 2 * (_norm_bytes(job, stage, size, shape.hidden) + size * shape.hidden) / tp
    # The qkv projection's output. Where tp is above the KV head count, every rank gathers all of it.
    projected = qkv_width(shape) if tp > shape.kv_heads else queries + 2 * keys
    on_cpu = job.hardware_at(stage.on_edge).is_cpu
    if selective:
        inputs = projected
    elif on_cpu and parallel.cp == 1:
        # The values are a view of that output, and so are the queries and keys unless they are rotated.
        inputs = projected + (0 if shape.family == "gpt2" else queries + keys)
    else:
        # CUDA's fused kernels get a key for each query head.
        inputs = queries + 2 * (keys if on_cpu else queries) * _key_copies(parallel.cp)
    total += size * (inputs + queries)  # and attention's output
    if shape.family in ("qwen3", "qwen3_moe"):
        total += _norm_bytes(job, stage, size, queries + keys)
    # The first projection's output and the activation's. A gate that is not fused also saves the opened gate.
    fused = shape.family == "gpt2" or (on_cpu and size == 4)
    inner = up_width(shape) + shape.ffn * (1 if fused else 2)
    if not shape.experts:
        return total + size * inner / tp
    # An expert also saves its input, its output, and the product before the router's weight scales it.
    routed = size * (inner + shape.ffn + (1 + parallel.expert_tp) * shape.hidden)
    return total + (shape.top_k * routed + 8 * shape.experts) / tp


def _key_copies(cp: int) -> float:
    """A cp rank has two pieces of each row, and each piece selects all the keys up to its own end."""
    return 1 if cp == 1 else cp + 0.5


def _norm_bytes(job: Job, stage: Stage, size: int, width: float) -> float:
    """A fused norm saves its input. In 16 bits a CPU's RMSNorm is not fused, and saves two fp32 tensors."""
    fused = job.shape.family == "gpt2" or size == 4 or not job.hardware_at(stage.on_edge).is_cpu
    return width * (size if fused else 8)


def _layers_in_flight(job: Job, role: ModelRole, stage: Stage, count: int) -> float:
    """Layers times micro-batches whose forward pass is done and whose backward pass is not, at the most."""
    pp, vpp = role.parallel.pp, role.parallel.vpp
    if role.edge and stage.on_edge:
        return stage.chunks[0] * in_flight(job, role, role.edge, EDGE, count) + stage.chunks[1]
    if role.edge:
        return stage.layers * in_flight(job, role, role.edge, stage.pp_rank, count)
    if vpp == 1:
        return stage.layers * min(count, pp - stage.pp_rank)
    warm_up = 2 * (pp - stage.pp_rank - 1) + (vpp - 1) * pp
    return stage.layers / vpp * min(count * vpp, warm_up + 1)
