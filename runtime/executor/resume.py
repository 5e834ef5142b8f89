"""Whether a checkpoint still means something to a plan, and what has changed since it was saved."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from distrl.compiler.plan.plan import Plan
from distrl.runtime.errors import InputError
from distrl.runtime.executor.checkpoints import Checkpoint, CheckpointStore, read_checkpoint
from distrl.runtime.executor.fingerprints import fingerprints, weights_of

# These follow from other settings, which are reported in their place.
_DERIVED = {
    "lags",
    "groups",
    "memory",
    "parameters",
    "processes",
    "needs",
    "nullable",
    "policy_dtype",
    "checkpointed",
    "shares_weights_with",
    "assumed",
}


def find_resumable(store: CheckpointStore, plan: Plan) -> Checkpoint | None:
    """The newest checkpoint. A damaged one is an error, since going back further discards work."""
    published = store.published()
    if not published:
        return None
    try:
        checkpoint = read_checkpoint(published[-1])
        checkpoint.verify()
    except InputError as error:
        fallback = f"resume from {published[-2].name}" if len(published) > 1 else "start again"
        raise InputError(f"{error}\nMove {published[-1]} away to {fallback}") from None
    if reasons := list(_conflicts(checkpoint.plan, plan, _changed_files(checkpoint, plan))):
        listed = "".join(f"\n  {reason}" for reason in reasons)
        raise InputError(
            f"the checkpoint {checkpoint.path} does not fit this spec:{listed}\n"
            "Undo the change to resume, or give `--out` another folder to start again"
        )
    return checkpoint


def changes_since(checkpoint: Checkpoint, plan: Plan) -> list[str]:
    old, new = _settings(checkpoint.plan), _settings(plan)
    changes = [
        f"{key}: {old.get(key, 'unset')} -> {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    return (
        changes
        + _changed_files(checkpoint, plan)
        + (["the pipeline"] if _pipeline(checkpoint.plan) != _pipeline(plan) else [])
    )


def draws_under(checkpoint: Checkpoint, plan: Plan) -> dict[str, int]:
    """A position is counted in batches, so with another batch size it moves to the first rows not yet seen."""
    draws = {}
    for name in checkpoint.draws.keys() & plan.data.keys():
        old, new = checkpoint.plan.data[name].batch, plan.data[name].batch
        drawn = checkpoint.draws[name]
        if not old or not new:
            draws[name] = drawn
        elif plan.data[name].kind == "random":
            draws[name] = math.ceil(drawn * old / new)
        else:
            rows = checkpoint.data_rows[name]
            passes, position = divmod(drawn, rows // old)  # a pass drops the rows that fill no batch
            draws[name] = passes * (rows // new) + min(math.ceil(position * old / new), rows // new)
    return draws


def _changed_files(checkpoint: Checkpoint, plan: Plan) -> list[str]:
    return [name for name, digest in fingerprints(plan).items() if checkpoint.fingerprints.get(name, digest) != digest]


def _conflicts(old: Plan, new: Plan, changed_files: list[str]) -> Iterator[str]:
    if old.experiment.name != new.experiment.name:
        yield f"it is of the experiment `{old.experiment.name}`, not `{new.experiment.name}`"
        return
    saved, trained = ({name: it for name, it in plan.model_roles.items() if it.training} for plan in (old, new))
    for name in sorted(saved.keys() - trained.keys()):
        yield f"it holds `{name}`, which the spec no longer trains"
    for name, role in trained.items():
        if (before := saved.get(name)) is None or before.kind != role.kind:
            yield f"it holds no {role.kind} called `{name}`"
            continue
        was, now = old.models[before.model], new.models[role.model]
        for key, size in asdict(now.shape).items():
            if size != getattr(was.shape, key) and (key != "context" or now.shape.family == "gpt2"):
                yield f"the model of `{name}` had {key} = {getattr(was.shape, key)}, and now has {size}"
        if _differs(was.source, now.source):
            yield f"`{name}` was trained from {was.source or 'random weights'}, not {now.source or 'random weights'}"
        elif was.tokenizer and now.tokenizer and _differs(was.tokenizer, now.tokenizer):
            yield f"`{name}` was trained with the tokenizer of {was.tokenizer}, not {now.tokenizer}"
        # A checkpoint holds only the adapters, and the seed gives the random weights beneath them.
        if role.training and role.training.lora and not now.source and old.experiment.seed != new.experiment.seed:
            yield f"the adapters of `{name}` fit the random weights of seed {old.experiment.seed}"
        if role.training and role.training.lora and weights_of(role.model) in changed_files:
            yield f"the adapters of `{name}` fit other weights than {now.source} holds now"
        if before.training and role.training and before.training.lora != role.training.lora:
            yield f"`{name}` had {before.training.lora or 'no LoRA'}, and now has {role.training.lora or 'none'}"


def _differs(old: str | None, new: str | None) -> bool:
    """A folder that is gone is taken to have moved to the new place."""
    moved = old is not None and new is not None and Path(old).is_absolute() and not Path(old).exists()
    return old != new and not moved


def _settings(plan: Plan) -> dict[str, Any]:
    blocks: dict[str, Any] = {"experiment": plan.experiment, **plan.models, **plan.pools, **plan.data, **plan.roles}
    blocks |= {"health": plan.health} if plan.health else {}
    return dict(pair for name, block in blocks.items() for pair in _flattened(name, asdict(block)))


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if name not in _DERIVED:
                # The plan's grouping of a role's keys is not the spec's.
                yield from _flattened(key if name in ("training", "generation", "shape") else f"{key}.{name}", inner)
    elif value is not None:
        yield key, list(value) if isinstance(value, tuple) else value


def _pipeline(plan: Plan) -> list[object]:
    return [replace(call, result=None) for call in plan.calls]
