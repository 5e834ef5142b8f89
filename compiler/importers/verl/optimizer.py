"""A role's optimizer, and the actor's adapters."""

from math import ceil

from distrl.compiler.importers.verl.models import Model
from distrl.compiler.importers.verl.settings import MODEL, Settings
from distrl.compiler.importers.verl.trainers import Trainer
from distrl.compiler.importers.verl.writing import Entries, unless
from distrl.dsl.values import Quoted

_SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}
_SCHEDULE_KEYS = ("warmup_style", "lr_scheduler_type", "lr_decay_style", "decay_type")
_DEFAULT_SCHEDULES = {"veomni": "cosine", "torchtitan": "linear"}
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MEGATRON_MODULES = {
    "linear_qkv": _ATTENTION[:3],
    "linear_proj": _ATTENTION[3:],
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
}


def read_optimizer(settings: Settings, trainer: Trainer, role: str, key: str, first_step: int) -> Entries:
    optim, into = f"{key}.optim", f"{role}.optimizer"
    lr = settings.number(f"{optim}.lr", 1e-6 if role == "actor" else 1e-5, f"{into}.lr")
    named = next((f"{optim}.{name}" for name in _SCHEDULE_KEYS if settings.value(f"{optim}.{name}")), "")
    schedule = settings.choice(
        named, _DEFAULT_SCHEDULES.get(trainer.engine, "constant"), f"{into}.schedule", _SCHEDULES
    )
    floor = _floor(settings, optim, lr, f"{into}.min_lr") if schedule != "constant" else 0
    length = trainer.steps * trainer.rounds
    if schedule != "constant" and trainer.unreached:
        settings.unsupported("trainer.total_epochs", "it ends the run before the learning rate has finished falling")
    if schedule != "constant" and settings.value(f"{optim}.lr_decay_steps", length) != length:
        settings.unsupported(f"{optim}.lr_decay_steps", "distrl's learning rate falls over the whole run")
    warmup = _warmup(settings, trainer, optim, f"{into}.warmup")
    if trainer.steps and 0 < (updates := trainer.steps + 1 - first_step) < warmup:
        settings.note(
            f"The run ends within the {warmup:g} steps of the {role}'s warm-up, so the spec warms up for {updates} "
            f"steps, to the rate that those reach. For a longer run, write lr = {lr:g}, warmup = {warmup:g}."
        )
        lr, warmup, floor = float(f"{lr * updates / warmup:.12g}"), updates, 0
    # FSDP and Megatron each have a key of their own for the clip.
    clip = settings.number(f"{optim}.clip_grad", 1, f"{into}.clip")
    eps = settings.number(f"{optim}.eps", 1e-8, f"{into}.eps")
    betas = settings.items(f"{optim}.betas", [0.9, 0.999], f"{into}.betas")
    return {
        "lr": lr,
        "betas": unless([beta if type(beta) in (int, float) else Quoted(str(beta)) for beta in betas], [0.9, 0.999]),
        "eps": unless(settings.number(f"{optim}.override_optimizer_config.eps", eps, f"{into}.eps"), 1e-8),
        "weight_decay": unless(settings.number(f"{optim}.weight_decay", 0.01, f"{into}.weight_decay"), 0),
        "clip": unless(settings.number(f"{key}.grad_clip", clip, f"{into}.clip"), 1),
        "warmup": unless(warmup, 0),
        "schedule": unless(schedule, "constant"),
        "min_lr": unless(floor, 0),
    }


def read_lora(settings: Settings, policy: Model, megatron: bool) -> Entries:
    prefix, alpha = (f"{MODEL}.lora.", 32) if megatron else (f"{MODEL}.lora_", 16)
    key = f"{prefix}target_modules" if megatron else f"{MODEL}.target_modules"
    rank = settings.count(f"{prefix}rank", 0, "actor.lora", least=0)
    if not rank:
        for unused in (f"{prefix}alpha", key):
            settings.without_effect(unused, "there are no adapters")
        return {}
    modules = [str(module) for module in settings.items(key, "all-linear", "actor.lora.targets")]
    targets = [target for module in modules for target in _MEGATRON_MODULES.get(module, [module])]
    if modules == ["all-linear"] or (megatron and set(modules) == set(_MEGATRON_MODULES)):
        targets = []
    elif not isinstance(settings.value(key), list) or not all(it.replace(".", "_").isidentifier() for it in targets):
        settings.unsupported(key, "distrl takes a list of the projections' names, and no pattern")
        targets = []
    if policy.shape and policy.shape.experts and not (targets and set(targets) <= set(_ATTENTION)):
        settings.unsupported(f"{prefix}rank", "distrl adapts a mixture's attention, and verl its experts too")
    shared = [set(_MEGATRON_MODULES[fused]) for fused in ("linear_qkv", "linear_fc1")]
    is_fused = megatron and settings.value(f"{prefix}type", "lora") == "lora"
    if not is_fused and (
        not targets or any(len(names & {it.split(".")[-1] for it in targets}) > 1 for names in shared)
    ):
        settings.note(
            "This recipe's LoRA has an A matrix for each projection. On distrl's Megatron engine, q, k and v share "
            "one, as do gate and up."
        )
    alpha_ = settings.number(f"{prefix}alpha", alpha, "actor.lora.alpha")
    return {"rank": rank, "alpha": alpha_, "targets": [Quoted(target) for target in targets] or None}


def _floor(settings: Settings, optim: str, lr: float, into: str) -> float:
    shares = [lr * settings.number(f"{optim}.{name}", 0, into) for name in ("min_lr_ratio", "min_lr_factor")]
    rates = [settings.number(f"{optim}.{name}", 0, into) for name in ("min_lr", "lr_min")]
    return float(f"{max(shares + rates):.12g}")


def _warmup(settings: Settings, trainer: Trainer, optim: str, into: str) -> float:
    """In steps, or as a share where the run's length is not known."""
    if trainer.engine == "veomni":
        settings.without_effect(f"{optim}.lr_warmup_steps", "VeOmni reads the ratio alone")
    steps = -1 if trainer.engine == "veomni" else settings.count(f"{optim}.lr_warmup_steps", -1, into, least=-1)
    if steps <= 0:
        share = settings.number(f"{optim}.lr_warmup_steps_ratio", 0, into)
        planned = (trainer.steps + trainer.unreached) * trainer.rounds
        length = share and settings.count(f"{optim}.lr_decay_steps", planned, into)
        if not length:
            return share
        steps = int(share * length)
    if steps and trainer.rounds > 1:
        settings.note(
            f"verl's learning rate moves {trainer.rounds} times between two syncs, and distrl's once. "
            f"So its warm-up of {steps} is one of {ceil(steps / trainer.rounds)} here."
        )
    return ceil(steps / trainer.rounds)
