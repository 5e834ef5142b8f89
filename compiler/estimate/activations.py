"""The bytes that a pass keeps on one rank, counted from the tensors that the engine's operations save and make."""

from math import ceil
from typing import NamedTuple

from distrl.compiler.estimate.edge_time import in_flight
from distrl.compiler.estimate.layer_memory import LayerMemory
from distrl.compiler.estimate.parameters import has_vocabulary_head, local_vocab
from distrl.compiler.estimate.stages import Stage, layout_of
from distrl.compiler.estimate.workload import Job, Passes, Work
from distrl.compiler.plan.edge_schedule import EDGE
from distrl.compiler.plan.kernels import ACTIVATION_WINDOW_BYTES, LOGIT_ROWS
from distrl.compiler.plan.roles import ModelRole


class PassBytes(NamedTuple):
    saved: int  # what autograd holds for the backward passes that are still to come
    working: int  # beside that, at the worst moment
    logits: int


def pass_bytes(job: Job, role: ModelRole, stage: Stage, work: Work, passes: Passes) -> PassBytes:
    layer, parallel = LayerMemory(job, role, stage), layout_of(role, stage)
    tokens = passes.most_tokens / parallel.cp
    # Targets can crowd into one cp rank's tokens.
    targets = min(passes.most_targets, tokens)
    training = role.training if work.op == "train" else None
    logits = _logits(layer, work, targets, training is not None) if stage.head else 0
    head = tokens * layer.hidden * (1 + 2 / parallel.tp) + targets * layer.hidden if stage.head else 0.0
    if stage.head and not has_vocabulary_head(role.kind):
        head += 4 * targets * job.shape.hidden * (2 if training else 1)
    sizes = passes.most_tokens, passes.most_keys, passes.most_rows * work.sequences, work.length
    if training is None:
        working = max(layer.working(tokens, sizes, backward=False), head + logits) + tokens * layer.tables
        return PassBytes(0, int(working - logits), logits)
    # Under a budget of tokens, rows of other lengths make more passes, but no more tokens in all.
    chunks, layers = _in_flight(job, role, stage, passes.number + (passes.most_rows if role.micro_tokens else 0))
    replicas = role.parallel.dp / parallel.dp
    layers = min(layers, stage.layers * ceil(replicas) * passes.all_tokens / passes.most_tokens)
    saved = tokens * layers * layer.kept
    if layer.on_cpu:  # nothing limits its memory, so this leaves out what lives for one operation
        head = tokens * layer.norm + targets * job.shape.hidden * (layer.size if logits else 4) if stage.head else 0.0
        return PassBytes(int(saved), int(max(head, tokens * layer.saved * (training.recompute == "full"))), logits)
    is_offloaded = "activations" in training.offload
    backward = layer.working(tokens, sizes, backward=True, alone=training.recompute == "full" or is_offloaded)
    head += (work.temperatures - 1) * targets * layer.hidden * stage.head
    window = min(saved, ACTIVATION_WINDOW_BYTES) if is_offloaded else 0
    # A stage also keeps what it has sent on, and the tables of each micro-batch.
    between = chunks * tokens * (layer.tables + (layer.stream if parallel.pp > 1 or role.edge else 0))
    working = max(backward + window, head + logits) + between + tokens * layers * layer.pinned_indices
    return PassBytes(int(saved), int(working - logits), logits)


def _logits(layer: LayerMemory, work: Work, targets: float, trains: bool) -> int:
    if not has_vocabulary_head(layer.role.kind):
        return 0
    rows = targets if trains and not layer.kernels.sliced_logits else min(targets, LOGIT_ROWS)
    # A pass of one slice keeps it, and does so for each temperature.
    if layer.kernels.fused:
        each = layer.size * work.temperatures
    else:  # they are kept in fp32, beside either their 16-bit form or the weights that entropy needs
        each = 4 * work.temperatures + (4 if work.entropy else layer.size % 4)
    return int(rows * local_vocab(layer.architecture, layer.tp) * each)


def _in_flight(job: Job, role: ModelRole, stage: Stage, count: int) -> tuple[int, float]:
    """The chunks whose forward pass is done and whose backward pass is not, at the most, and their layers."""
    pp, vpp = role.parallel.pp, role.parallel.vpp
    if role.edge:
        chunks = in_flight(job, role, role.edge, EDGE if stage.on_edge else stage.pp_rank, count)
        return chunks, stage.chunks[0] * chunks + sum(stage.chunks[1:])
    if vpp == 1:
        chunks = min(count, pp - stage.pp_rank)
        return chunks, stage.layers * chunks
    warm_up = 2 * (pp - stage.pp_rank - 1) + (vpp - 1) * pp
    chunks = min(count * vpp, warm_up + 1)
    # Waves of one micro-batch for each stage visit the chunks in turn.
    return chunks, max(stage.chunks) * chunks if len(set(stage.chunks)) > 1 else stage.layers / vpp * chunks
