"""Puts the resolved roles and the written graph together as a draft plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from distrl.compiler.context import Context
from distrl.compiler.graph.values import Graph
from distrl.compiler.lower.data import data_for
from distrl.compiler.lower.evaluation import best_is_lowest, with_fresh_weights
from distrl.compiler.lower.guards import covering, covers
from distrl.compiler.lower.old_log_probs import with_old_log_probs, with_staleness
from distrl.compiler.lower.references import with_references
from distrl.compiler.lower.sharing import with_shared_weights
from distrl.compiler.lower.syncs import needs_checkpoint, policy_of, with_lagged_syncs
from distrl.compiler.lower.vllm import with_sleep
from distrl.compiler.plan.calls import Call, Draw, GroupScore, Score, Train
from distrl.compiler.plan.experiment import Checkpoints, Experiment, Health, Log
from distrl.compiler.plan.graph import ancestry, environment_of, inputs_of
from distrl.compiler.plan.placement import ProcessSet
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.residency import homes_of_calls
from distrl.compiler.plan.roles import ModelRole, RewardRole, Role
from distrl.dsl import syntax
from distrl.dsl.schema.blocks import Checkpoint
from distrl.dsl.spec import Spec


def draft_plan(context: Context, graph: Graph, roles: Mapping[str, Role], sets: dict[str, ProcessSet]) -> Plan:
    """It holds only the models, pools and data that something uses."""
    spec, calls = context.spec, _lowered(graph)
    # A generator is left out with its policy, whose tensors it might have shared.
    roles = {name: role for name, role in roles.items() if (policy_of(calls, name) or name) in roles}
    roles = {name: _finished(context, graph, calls, name, role) for name, role in roles.items()}
    data = {call.data: data_for(context, graph, roles, call.data) for call in calls if isinstance(call, Draw)}
    models = {role.model for role in roles.values() if isinstance(role, ModelRole)} | {d.model for d in data.values()}
    pools = {part.pool for each in sets.values() for part in each.devices} | {d.stays_on for d in data.values()}
    plan = Plan(
        experiment=_experiment(context, graph),
        models={name: model for name, model in context.models.items() if name in models},
        pools={name: pool for name, pool in context.pools.items() if name in pools},
        process_sets=sets,
        data=data,
        roles=roles,
        calls=calls,
        health=Health(**dict(spec.health)) if spec.health else None,
        written=_written(spec),
    )
    return with_shared_weights(with_sleep(with_references(plan)))


def data_behind(graph: Graph, id: str) -> list[str]:
    return [call.data for call in ancestry(graph.calls, [id]) if isinstance(call, Draw)]


def training_data(graph: Graph) -> str | None:
    """That of the first update that every step makes; without training, the first that is drawn."""
    updates = sorted(
        (call for call in graph.calls.values() if isinstance(call, Train)), key=lambda call: len(call.guards)
    )
    ids = [call.rows for call in updates] or [id for id, call in graph.calls.items() if not call.evaluates]
    return next((name for id in ids for name in data_behind(graph, id)), None)


def _lowered(graph: Graph) -> tuple[Call, ...]:
    calls = with_lagged_syncs([call for call in graph.calls.values() if not call.evaluates], graph.lags)
    calls = with_staleness(with_old_log_probs(calls))

    def drawn_when_used(draw: Draw) -> Draw:
        uses = [call.guards for call in calls if draw.id in inputs_of(call)]
        if not uses:
            return draw
        guards = covering(uses)
        exact = any(covers(use, guards) for use in uses)
        return replace(draw, guards=guards, uses=() if exact else tuple(dict.fromkeys(uses)))

    step = [drawn_when_used(call) if isinstance(call, Draw) else call for call in calls]
    return (*step, *with_fresh_weights(step, [call for call in graph.calls.values() if call.evaluates]))


def _finished(context: Context, graph: Graph, calls: Sequence[Call], name: str, role: Role) -> Role:
    if isinstance(role, ModelRole) and role.generation:
        generation = replace(role.generation, checkpointed=needs_checkpoint(calls, name))
        # It starts with its policy's weights, so those are what it loads.
        return replace(role, generation=generation, model=context.model_name(policy_of(calls, name)) or role.model)
    if isinstance(role, RewardRole):
        homes = homes_of_calls(calls, {name: data.stays_on for name, data in context.spec.data.items()})
        read = [call for call in calls if isinstance(call, Score) and call.role == name]
        home = next(filter(None, (homes[call.id] for call in read)), None)
        voted = {call.rewards for call in calls if isinstance(call, GroupScore) and call.kind == "majority"}
        role = replace(role, gives_answers=bool(role.rule) and any(call.id in voted for call in read))
        return replace(role, stays_on=home, reads_episodes=any(environment_of(graph.calls, it.samples) for it in read))
    return role


def _experiment(context: Context, graph: Graph) -> Experiment:
    name, block = context.spec.name or "", context.spec.experiment
    if block is None:  # it has an error, and memory is checked all the same
        return Experiment(name=name, steps=1)
    experiment = Experiment(name=name, training_data=training_data(graph), **dict(block))
    log = replace(Log(**dict(block.log)), samples=None if block.log.samples == "all" else block.log.samples)
    return replace(experiment, checkpoint=_checkpoints(block.checkpoint, graph), log=log)


def _checkpoints(block: Checkpoint, graph: Graph) -> Checkpoints:
    return Checkpoints(
        every=block.every if isinstance(block.every, int) else None,
        seconds=block.every if isinstance(block.every, float) else None,
        keep=None if block.keep == "all" else block.keep,
        best=block.keep_best,
        best_is_lowest=best_is_lowest(graph.calls, block.keep_best or ""),
        final=block.final,
        allow_changed_data=block.allow_changed_data,
    )


def _written(spec: Spec) -> tuple[str, ...]:
    keys = []
    for key, entry in spec.entries.items():
        if isinstance(entry, syntax.Assign) and entry.value.span.text != "auto":
            block, _, rest = key.partition(".")
            keys.append(f"experiment.{rest}" if block == spec.name else key)
    return tuple(sorted(keys))
