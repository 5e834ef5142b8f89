"""What someone has changed in a spec between two of its plans, under the spec's own names."""

import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from distrl.compiler.plan.calls import Generate, Score, Train
from distrl.compiler.plan.placement import Pool
from distrl.compiler.plan.plan import Plan

_SPEC_NAMES = {"memory_bytes": "memory", "worker_class": "class", "environment_class": "class", "methods": "method"}
_SPEC_NAMES |= {"sources": "source", "best": "keep_best"}
_UNNAMED_GROUPS = ("training", "generation")  # the plan's grouping of keys is not the spec's
_NEVER_INFERRED = re.compile(
    r"\.(seed|batch|max_tokens|overlong|shuffle|top_p|top_k|min_new_tokens)$|\.(optimizer|lora|args|megatron)\."
)


def changes_between(old: Plan, new: Plan) -> list[str]:
    """It leaves out what the compiler infers, and where the data's files are."""
    before, after, written = settings_of(old), settings_of(new), {*old.written, *new.written}
    if not old.written:  # format 1 does not say which keys were written
        written |= {key for key in before if _NEVER_INFERRED.search(key)}
    changes = [
        f"{key}: {before.get(key, 'unset')} -> {after.get(key, 'unset')}"
        for key in before | after
        if before.get(key) != after.get(key) and not written.isdisjoint(_with_blocks(key))
    ]
    for name, now in new.models.items():
        if (was := old.models.get(name)) and not (was.provisional or now.provisional) and was.shape == now.shape:
            changes += [f"the config.json of `{name}`"] * (was.architecture != now.architecture)
    # The compiler of format 1 lowered the same pipeline to other calls.
    outline = _pipeline if old.written else _outline
    return changes + (["the pipeline"] if outline(old) != outline(new) else [])


def settings_of(plan: Plan) -> dict[str, Any]:
    named: dict[str, Any] = {"experiment": plan.experiment, **plan.models, **plan.data, **plan.roles}
    named |= {"health": plan.health} if plan.health else {}
    blocks = {name: asdict(block) for name, block in named.items()} | {n: _pool(it) for n, it in plan.pools.items()}
    for name, model in plan.models.items():
        blocks[name] |= asdict(model.shape)
    if seconds := plan.experiment.checkpoint.seconds:
        blocks["experiment"]["checkpoint"]["every"] = f"{seconds:g}s"
    blocks["experiment"]["checkpoint"]["keep"] = plan.experiment.checkpoint.keep or "all"
    return dict(pair for name, block in blocks.items() for pair in _flattened(name, block))


def _pool(pool: Pool) -> dict[str, Any]:
    per_node = pool.nodes if len(set(pool.nodes)) > 1 else pool.nodes[0]
    return asdict(pool) | {"nodes": len(pool.nodes), "devices_per_node": per_node}


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(key if name in _UNNAMED_GROUPS else f"{key}.{_SPEC_NAMES.get(name, name)}", inner)
    elif value is not None:
        yield key, list(value) if isinstance(value, tuple) else value


def _with_blocks(key: str) -> list[str]:
    words = key.split(".")
    return [".".join(words[:count]) for count in range(2, len(words) + 1)]


def _pipeline(plan: Plan) -> list[object]:
    return [replace(call, result=None) for call in plan.calls]


def _outline(plan: Plan) -> list[object]:
    def arguments(call: Generate | Score | Train) -> object:
        if isinstance(call, Train):
            return call.updates, call.epochs, call.average, [(term.kind, term.weight) for term in call.loss]
        return (call.n, call.temperature) if isinstance(call, Generate) else None

    return [(it.role, it.guards, arguments(it)) for it in plan.calls if isinstance(it, Generate | Score | Train)]
