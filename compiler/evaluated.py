"""The spec that `distrl eval` compiles: its `evaluate` blocks alone, on other weights."""

import os
from copy import copy

from distrl.dsl import syntax
from distrl.dsl.schema.blocks import Checkpoint, Log, Model
from distrl.dsl.schema.roles import Generator, ModelRole, Policy, ReferenceRole, Reward, Role
from distrl.dsl.spec import Spec
from distrl.dsl.values import Quoted

_KEPT = ("dtype", "context", "chat_template", "chat_template_kwargs")


def evaluations_of(spec: Spec) -> list[syntax.Evaluate]:
    return [it for it in spec.pipeline.statements if isinstance(it, syntax.Evaluate)] if spec.pipeline else []


def subjects_of(spec: Spec) -> list[str]:
    """The roles whose weights are evaluated: policies and their generators, or without any, those that sample."""
    calls = _calls(spec.pipeline) if spec.pipeline else []
    subjects = [name for name, role in spec.roles.items() if isinstance(role, Policy)]
    method = "sync" if subjects else "generate"
    called = (call.role.name for call in calls if call.role and call.function.name == method)
    return subjects + [name for name in dict.fromkeys(called) if isinstance(spec.roles.get(name), Generator)]


def for_evaluation(spec: Spec, source: Quoted | None, samples: bool) -> Spec:
    """Of a spec that has no error. Without a `source`, the weights are those that it starts from."""
    assert spec.pipeline is not None
    assert spec.experiment is not None
    blocks = [syntax.Evaluate(it.period, tuple(filter(_is_no_sync, it.body)), it.span) for it in evaluations_of(spec)]
    statements: list[syntax.Statement] = [*_assignments_for(spec.pipeline, blocks), *blocks]
    used = {name.name for statement in statements for name in syntax.used_names(statement)}
    used |= {
        role.judge for name, role in spec.roles.items() if name in used and isinstance(role, Reward) and role.judge
    }
    result, subjects = copy(spec), subjects_of(spec)
    result.pipeline = spec.pipeline._replace(statements=tuple(statements))
    result.models, result.declared, result.roles = dict(spec.models), dict(spec.declared), {}
    for name, role in spec.roles.items():
        if name in used:
            result.roles[name] = _evaluated(result, name, role, source) if name in subjects else role
        else:
            del result.declared[name]
    log = Log().model_copy(update={"samples": "all" if samples else 0})
    settings = {"steps": 1, "passes": None, "restarts": 0, "checkpoint": Checkpoint(), "log": log}
    result.experiment, result.health = spec.experiment.model_copy(update=settings), None
    return result


def _evaluated(spec: Spec, name: str, role: Role, source: Quoted | None) -> Role:
    assert isinstance(role, ModelRole)
    own = spec.models[role.model]
    if source is not None and not (own.source and _is_same(own.source, source)):
        # A reference of the same model keeps its weights, which DPO's loss compares with.
        model, kept = f"evaluated {role.model}", {key: getattr(own, key) for key in _KEPT}
        kept |= {"family": own.family} if own.family == "transformers" else {}  # which chooses the engine
        spec.models[model] = Model().model_copy(update={"source": source} | kept)
        spec.declared[model] = spec.declared[role.model]
        role = role.model_copy(update={"model": model})
    if not isinstance(role, Policy):
        return role
    spec.declared[name] = spec.declared[name]._replace(kind="reference")
    fields = {key: getattr(role, key) for key in ReferenceRole.model_fields}
    fields["park"] = role.park if role.park == "auto" else ("weights",) * ("weights" in role.park)
    return ReferenceRole.model_construct(**fields)


def _is_same(one: Quoted, other: Quoted) -> bool:
    is_hub_id = not any(os.path.exists(it.path) for it in (one, other))
    return one == other if is_hub_id else one.path == other.path


def _assignments_for(pipeline: syntax.Pipeline, blocks: list[syntax.Evaluate]) -> list[syntax.Assign]:
    """The step's constants and losses that the blocks use."""
    wanted: set[str] = set()
    for block in blocks:
        own = {it.name.name for it in block.body if isinstance(it, syntax.Assign)}
        wanted |= {name.name for name in syntax.used_names(block)} - own
    kept = []
    for statement in reversed(pipeline.statements):
        if isinstance(statement, syntax.Assign) and statement.name.name in wanted:
            wanted |= {name.name for name in syntax.used_names(statement)}
            kept.append(statement)
    return kept[::-1]


def _calls(node: syntax.Node) -> list[syntax.Call]:
    return [it for it in syntax.walk(node) if isinstance(it, syntax.Call)]


def _is_no_sync(statement: syntax.Statement) -> bool:
    return not (isinstance(statement, syntax.Call) and statement.role and statement.function.name == "sync")
