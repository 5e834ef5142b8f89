"""A role as arguments of Megatron-LM's own `pretrain_gpt.py` (0.21): the same model, layout, batch and optimizer."""

import math
from collections.abc import Iterator
from typing import Any

from distrl.compiler.emit.text import NoLaunch
from distrl.compiler.plan.architecture import Architecture, Attention, Dense, Rope
from distrl.compiler.plan.calls import Train
from distrl.compiler.plan.guards import training_steps
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import ModelRole, Training

# A flag with its values. True is a bare flag, and False leaves it out.
Flags = dict[str, Any]

# The settings of a `megatron` block whose flags are not simply their names.
_SWITCHES_OFF = {
    "bias_activation_fusion": ("no-bias-gelu-fusion", "no-bias-swiglu-fusion"),
    "bias_dropout_fusion": ("no-bias-dropout-fusion",),
    "clone_scatter_output_in_embedding": ("no-clone-scatter-output-in-embedding",),
}
# These have no flag, and change no result.
_SET_BY_THE_SCRIPT = ("deallocate_pipeline_outputs", "batch_p2p_sync")


def pretrain_arguments(plan: Plan, name: str) -> list[list[str]]:
    """One list for each flag."""
    role = plan.model_roles[name]
    architecture, training = plan.models[role.model].architecture, role.training
    train = next((call for call in plan.calls if isinstance(call, Train) and call.role == name), None)
    if training is None or train is None:
        raise NoLaunch("the role is not trained, and pretrain_gpt.py only trains")
    if role.kind == "critic":
        raise NoLaunch("a critic has a scalar head, and pretrain_gpt.py trains language models only")
    if training.lora:
        raise NoLaunch("pretrain_gpt.py has no LoRA")
    if training.uses_muon:
        raise NoLaunch("only AdamW is translated for pretrain_gpt.py")
    if role.edge:
        raise NoLaunch("pretrain_gpt.py cannot split a model between an edge and a cloud")
    flags = _model(architecture) | _positions(architecture.rope) | _layout(role) | _batch(plan, role, train)
    flags |= _optimizer(plan, role, training, train) | _memory(training) | _passed_through(role)
    # The script reads its own indexed data sets, so these stand in until the user names one.
    flags |= {"mock-data": True, "tokenizer-type": "NullTokenizer", "eval-iters": 0, "eval-interval": 10**9}
    return list(_spelled(flags))


def _model(architecture: Architecture) -> Flags:
    shape, experts, (layer, *others) = architecture.shape, architecture.experts, architecture.kinds
    attention, feed_forward = layer.mixer, layer.feed_forward
    bias = isinstance(feed_forward, Dense) and feed_forward.bias
    if (
        others
        or not isinstance(attention, Attention)
        or attention.window
        or attention.gated
        or attention.out_bias != bias
        or (experts and (experts.shared or experts.router != "softmax"))
    ):
        raise NoLaunch("only models of equal layers, with plain attention and plain experts, are translated for it")
    flags = {
        "num-layers": shape.layers,
        "hidden-size": shape.hidden,
        "ffn-hidden-size": shape.ffn,
        "num-attention-heads": shape.heads,
        "group-query-attention": True,  # without it, the next flag is ignored
        "num-query-groups": shape.kv_heads,
        "kv-channels": shape.head_size,
        "vocab-size": shape.vocab,
        "make-vocab-size-divisible-by": 1,
        "untie-embeddings-and-output-weights": not shape.tied,
        "normalization": "LayerNorm" if architecture.norm == "layer" else "RMSNorm",
        "norm-epsilon": architecture.norm_eps,
        "swiglu": not isinstance(feed_forward, Dense) or feed_forward.activation == "swiglu",
        "disable-bias-linear": not bias,
        "add-qkv-bias": attention.qkv_bias,
        "qk-layernorm": attention.qk_norm,
        "init-method-std": architecture.init_std,
        "hidden-dropout": 0,
        "attention-dropout": 0,
    }
    if not experts:
        return flags
    if shape.top_k == 1 and experts.normalize:
        raise NoLaunch("Megatron's router cannot normalise the probability of a single chosen expert")
    return flags | {
        "num-experts": shape.experts,
        "moe-ffn-hidden-size": shape.ffn,
        "moe-router-topk": shape.top_k,
        "moe-router-pre-softmax": not experts.normalize,
        "moe-router-dtype": "fp32",
        "moe-router-load-balancing-type": "none",
        "moe-token-dispatcher-type": "alltoall",
    }


def _positions(rope: Rope | None) -> Flags:
    if rope is None:
        return {"position-embedding-type": "learned_absolute"}
    # The fused kernel needs Transformer Engine.
    flags = {"position-embedding-type": "rope", "rotary-base": int(rope.base), "no-rope-fusion": True}
    scaling = rope.scaling
    if scaling is None:
        return flags
    if scaling.kind == "linear" and scaling.factor.is_integer():
        return flags | {"rotary-seq-len-interpolation-factor": int(scaling.factor)}
    blend = (scaling.original_context, scaling.slow_turns, scaling.fast_turns)
    if scaling.kind == "llama3" and blend == (8192, 1, 4):
        return flags | {"use-rope-scaling": True, "rope-scaling-factor": scaling.factor}
    is_usual = scaling.truncate and math.isclose(scaling.attention_factor, 1 + 0.1 * math.log(scaling.factor))
    if scaling.kind == "yarn" and is_usual:
        names = ("yarn-original-max-position-embeddings", "yarn-beta-slow", "yarn-beta-fast")
        flags |= {"position-embedding-type": "yarn", "rotary-scaling-factor": scaling.factor}
        return flags | dict(zip(names, blend, strict=True))
    raise NoLaunch(f"pretrain_gpt.py has no flags for this model's {scaling.kind} RoPE scaling")


def _layout(role: ModelRole) -> Flags:
    parallel = role.parallel
    flags: Flags = {
        "tensor-model-parallel-size": parallel.tp,
        "sequence-parallel": parallel.tp > 1,
        "context-parallel-size": parallel.cp,
        "pipeline-model-parallel-size": parallel.pp,
        "expert-model-parallel-size": parallel.ep,
        "expert-tensor-parallel-size": parallel.expert_tp,  # it would default to tp
    }
    if len(set(role.layers)) > 1:
        # The layout also gives the number of virtual stages.
        flags["pipeline-model-parallel-layout"] = "E" + "|".join(f"t*{n}" if n else "" for n in role.layers) + "L"
    elif parallel.vpp > 1:
        flags["num-virtual-stages-per-pipeline-rank"] = parallel.vpp
    return flags


def _batch(plan: Plan, role: ModelRole, train: Train) -> Flags:
    value = next(call.result for call in plan.calls if call.id == train.rows)
    if value is None or value.rows is None:
        raise NoLaunch("pretrain_gpt.py needs a batch size, and this one is known only when the data is read")
    parallel = role.parallel
    rows = value.rows * (2 if value.type == "pairs" else 1)
    # With interleaving, each replica's micro-batches are a multiple of pp.
    unit = train.updates * parallel.dp * (parallel.pp if parallel.vpp > 1 else 1)
    if rows % unit:
        raise NoLaunch(
            f"pretrain_gpt.py needs equal shares: {rows} rows do not divide by {unit} "
            f"(updates * dp{' * pp' if parallel.vpp > 1 else ''})"
        )
    multiple = parallel.cp * math.lcm(2, parallel.tp) if parallel.cp > 1 else parallel.tp
    length = math.ceil((value.prompt_tokens + value.new_tokens) / multiple) * multiple
    most = role.micro_batch or max((role.micro_tokens or 0) // length, 1)
    return {
        "seq-length": length,
        "max-position-embeddings": max(plan.models[role.model].shape.context, length),
        "global-batch-size": rows // train.updates,
        "micro-batch-size": next(size for size in range(min(most, rows), 0, -1) if rows // unit % size == 0),
        "calculate-per-token-loss": True,
    }


def _optimizer(plan: Plan, role: ModelRole, training: Training, train: Train) -> Flags:
    optimizer = training.optimizer
    return {
        "seed": plan.experiment.seed or False,  # Megatron refuses 0
        **_schedule(plan, training, train),
        "lr": optimizer.lr,
        **({"min-lr": optimizer.min_lr} if optimizer.min_lr else {}),
        "lr-decay-style": optimizer.schedule,
        "adam-beta1": optimizer.betas[0],
        "adam-beta2": optimizer.betas[1],
        "adam-eps": optimizer.eps,
        "weight-decay": optimizer.weight_decay,
        "clip-grad": optimizer.clip,
        "bf16": role.dtype == "bf16",
        "fp16": role.dtype == "fp16",
        "accumulate-allreduce-grads-in-fp32": role.dtype != "fp32",
        "overlap-grad-reduce": training.overlap_grad_reduce,
        "use-distributed-optimizer": training.distributed_optimizer,
    }


def _schedule(plan: Plan, training: Training, train: Train) -> Flags:
    """An iteration there is one update."""
    warmup, updates = training.optimizer.warmup, train.updates * train.epochs
    if plan.experiment.steps is None:
        return {"lr-warmup-fraction": warmup} if 0 < warmup < 1 else {"lr-warmup-iters": int(warmup) * updates}
    steps = training_steps(plan.calls, train.role, plan.experiment.steps)
    rising = int(warmup if warmup >= 1 else round(warmup * steps, 6)) * updates
    return {
        "train-iters": steps * updates,
        "lr-warmup-iters": rising,
        "lr-decay-iters": max(steps * updates, rising + 1),  # Megatron asserts that this exceeds the warm-up
    }


def _memory(training: Training) -> Flags:
    flags: Flags = {}
    if training.recompute != "none":
        flags["recompute-granularity"] = training.recompute
    if training.recompute == "full":
        flags |= {"recompute-method": "uniform", "recompute-num-layers": 1}
    if "optimizer" in training.offload:
        flags |= dict.fromkeys(
            ["optimizer-cpu-offload", "use-precision-aware-optimizer", "use-distributed-optimizer"], True
        )
    return flags


def _passed_through(role: ModelRole) -> Flags:
    flags: Flags = {}
    for name, value in role.megatron.items():
        if name in _SWITCHES_OFF:
            flags |= dict.fromkeys(_SWITCHES_OFF[name], not value)
        elif name not in _SET_BY_THE_SCRIPT:
            flags[name.replace("_", "-")] = value
    if role.megatron.get("moe_aux_loss_coeff"):
        flags["moe-router-load-balancing-type"] = "aux_loss"
    return flags


def _spelled(flags: Flags) -> Iterator[list[str]]:
    for flag, value in flags.items():
        if value is True:
            yield [f"--{flag}"]
        elif value is not False:
            yield [f"--{flag}", str(value)]
