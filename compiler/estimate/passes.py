"""The seconds of a call that runs micro-batches through a pipeline: training, log-probs, values and scores."""

from math import log2

from distrl.compiler.estimate.edge_time import waits_of
from distrl.compiler.estimate.footprint import parameters_at, replicas, state_of, uses_fsdp
from distrl.compiler.estimate.hardware import BYTES
from distrl.compiler.estimate.kernels import head_time, layer_time
from distrl.compiler.estimate.layer_memory import LayerMemory
from distrl.compiler.estimate.parameters import has_vocabulary_head
from distrl.compiler.estimate.stages import Stage, edge_stages, layout_of, leading_stages
from distrl.compiler.estimate.workload import Job, Passes, Work, passes_of
from distrl.compiler.plan.roles import ModelRole, Training

Parts = dict[str, float]

# Traffic for each trained parameter: to add a pass's gradient to the fp32 one, and to clip and step Adam.
ACCUMULATE_BYTES = 8
ADAM_BYTES = 50
MUON_FLOPS = 22  # of five iterations, for each value of a matrix and each of its shorter side
JITTER = 0.01  # of the compute, for each doubling of a group that waits for its slowest rank in every layer
OFFLOAD_EXPOSED = 0.1  # the least share of activations' trips that the layers do not hide


def pass_seconds(job: Job, role: ModelRole, work: Work) -> Parts:
    passes = passes_of(role, work)
    parallel = role.parallel
    stages = leading_stages(job.architecture, role)
    times = [_micro_batch(job, role, stage, work, passes) for stage in stages]
    stage, slowest = max(zip(stages, times, strict=True), key=lambda pair: sum(pair[1].values()))
    parts = {cause: passes.number * seconds for cause, seconds in slowest.items()}
    # The pipeline fills and drains through the other stages, one chunk at a time.
    per_layer = sum(times[0].values()) / max(1, stages[0].layers)
    parts["bubble"] = (sum(role.layers) - stage.layers) * per_layer / parallel.vpp
    if role.edge:
        waits = waits_of(job, role, role.edge, work)
        parts |= {"edge": max(0.0, waits.edge - parts["bubble"]), "link": waits.link}
    if role.training and work.op == "train":
        backward = slowest["compute"] * 2 / 3 + slowest["recompute"]
        ends = [_update(job, role, role.training, each, backward) for each in (*stages, *edge_stages(role))]
        for cause, seconds in max(ends, key=lambda end: sum(end.values())).items():
            parts[cause] = parts.get(cause, 0.0) + seconds
    return {cause: work.updates * work.epochs * seconds for cause, seconds in parts.items()}


def link_bytes(job: Job, role: ModelRole, work: Work) -> int:
    """What crosses between an edge and its cloud in one call, both ways together."""
    crossings = 4 if work.op == "train" else 2
    return crossings * work.epochs * work.rows * work.row_tokens * job.shape.hidden * BYTES[role.dtype]


def _micro_batch(job: Job, role: ModelRole, stage: Stage, work: Work, passes: Passes) -> Parts:
    setting, layers = job.setting(role, stage.on_edge), stage.layers
    shape, parallel, hardware, size = job.shape, setting.rank.parallel, setting.hardware, setting.rank.size
    layer, own = layer_time(setting, passes.mean_tokens, work.keys, stage.spans), passes.mean_tokens / parallel.cp
    training = role.training if work.op == "train" else None
    compute, recompute, offload = layers * layer.compute, 0.0, 0.0
    if stage.head and has_vocabulary_head(role.kind):
        compute += head_time(setting, min(passes.mean_targets, own), training)  # on the cp rank without prompts
    tp, cp, ep, sends = 1.0, 1.0, 1.0, 1
    uneven = 0.0
    if parallel.cp > 1 and passes.mean_tokens > work.length:
        # A rank's early and late piece even out one row. Of several, both can be rows' ends, and the others wait.
        piece = own / 2
        uneven = layer.attention * (work.length / work.keys - 1) * max(0.0, 1 - piece / work.length)
    if training:
        compute += layers * layer.backward(training)
        recompute = layers * layer.again(training, hardware.is_cpu)
        # A product reads and writes its weight's fp32 gradient, which shows where a pass has few tokens for each.
        adding = ACCUMULATE_BYTES * sum(_trained(job, role, stage)) / hardware.memory_bandwidth
        compute += max(0.0, adding - layers * layer.products) if layers else 0.0
        # In the backward pass, half of tp's transfers hide behind products.
        uneven *= 4.5 if training.recompute == "full" else 3.5
        tp, cp, ep, sends = 2.0 if training.lora or hardware.is_cpu else 1.5, 2.0, 2.0, 2
        if training.recompute == "full":
            tp, cp, ep = tp + 0.75, 3.0, 2.5
        if "activations" in training.offload:
            moving = own * LayerMemory(job, role, stage).kept / hardware.host_bandwidth
            hidden = (layer.compute, layer.backward(training) + layer.again(training, hardware.is_cpu))
            offload = layers * sum(max(moving - each, OFFLOAD_EXPOSED * moving) for each in hidden)
    send = 0.0
    if parallel.pp > 1:
        send = hardware.send(own * shape.hidden * size / parallel.tp, hardware.in_one_node(parallel.world, 1))
    waiting = JITTER * (compute + recompute)
    return {
        "compute": compute,
        "recompute": recompute,
        "tp": tp * layers * layer.tp + waiting * log2(parallel.tp),
        "cp": layers * (cp * layer.cp + uneven) + waiting * log2(parallel.cp),
        "ep": ep * layers * layer.ep + waiting * log2(parallel.ep),
        "pp": sends * parallel.vpp * send,
        "offload": offload,
    } | _resharding(job, role, stage, training is not None, compute + recompute)


def _resharding(job: Job, role: ModelRole, stage: Stage, trains: bool, compute: float) -> Parts:
    """FSDP2 gathers the weights in each direction of each pass, and reduces its gradients, while other layers work."""
    if not uses_fsdp(job.architecture, role):
        return {}
    weights = BYTES[role.dtype] * parameters_at(job.architecture, role, stage).total
    moved = 2 * weights + 4 * sum(_trained(job, role, stage)) if trains else weights
    seconds = job.hardware_at(stage.on_edge).gather(moved, role.parallel.dp, 1)
    return {"dp": max(seconds - compute, seconds / max(1, stage.layers))}


def _trained(job: Job, role: ModelRole, stage: Stage) -> tuple[int, int]:
    held = parameters_at(job.architecture, role, stage)
    return (held.adapters, 0) if held.adapters else (held.dense, held.expert)


def _update(job: Job, role: ModelRole, training: Training, stage: Stage, backward: float) -> Parts:
    """Reducing the gradients and stepping. Overlap hides the reduction behind the last backward pass."""
    parallel, hardware = layout_of(role, stage), job.hardware_at(stage.on_edge)
    strides = parallel.tp, parallel.ep * parallel.expert_tp
    groups = list(zip(_trained(job, role, stage), replicas(parallel), strides, strict=True))
    reduce = sum(hardware.gather(4 * count, copies, stride) for count, copies, stride in groups if count)
    after = 0.0
    if uses_fsdp(job.architecture, role):  # each pass has paid for it
        reduce = 0.0
    elif training.distributed_optimizer:
        size = BYTES[role.dtype]
        after = sum(hardware.gather(size * count, copies, stride) for count, copies, stride in groups if count)
    else:
        reduce *= 2
    if training.overlap_grad_reduce:
        # The last bucket is complete only when the backward pass is.
        reduce = max(reduce - backward, reduce / max(1, stage.layers))
        after = max(after - backward / 2, after / max(1, stage.layers))  # and the next forward pass hides this
    state, muon = state_of(job.architecture, role, stage), 0.0
    if training.uses_muon:
        owned = sum(count / (copies if training.distributed_optimizer else 1) for count, copies, _ in groups)
        side = training.lora.rank if training.lora else min(job.shape.hidden, job.shape.ffn)
        muon = MUON_FLOPS * side * owned / hardware.matmul_flops
    return {
        "dp": reduce + after,
        "optimizer": ADAM_BYTES * state.moments / 8 / hardware.memory_bandwidth + muon,
        # Uploads and downloads overlap.
        "offload": 1.5 * state.moments / hardware.host_bandwidth if "optimizer" in training.offload else 0.0,
    }
