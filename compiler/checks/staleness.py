"""Generators that fall behind the policy that they sample for."""

from collections.abc import Iterator
from math import inf

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.values import Graph
from distrl.compiler.lower.syncs import generations_of, policy_of, training_generations, updates_of
from distrl.compiler.plan.calls import Guard, Sync, Train
from distrl.compiler.plan.graph import generations, judges, sampling_of
from distrl.compiler.plan.guards import first_step, horizon
from distrl.compiler.plan.losses import has_policy_gradient
from distrl.dsl.diagnostic import Check, Diagnostic, Edit, Fix, Label
from distrl.dsl.source import Span

STALE_GENERATOR = Check(
    "stale-generator",
    "warning",
    """A generator samples for a policy without getting its new weights, or gets them a step late by accident.

    The run then trains on samples of an older model, and its rewards stay flat. `sync` belongs after the policy's
    updates; `lag` asks for older weights on purpose.""",
    example="""
      pipeline {
        samples = rollout.generate(questions, n = 4)
        actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
    +   rollout.sync(actor)
      }""",
    context=REINFORCED,
)


def check_generator(context: Context, graph: Graph, name: str) -> None:
    if diagnostic := _never_synced(context, graph, name) or next(_synced_badly(context, graph, name), None):
        context.report(diagnostic)


def _never_synced(context: Context, graph: Graph, name: str) -> Diagnostic | None:
    """A teacher of another model follows no policy, and needs no sync."""
    calls, pipeline = list(graph.calls.values()), context.spec.pipeline
    source = policy_of(calls, name)
    if all(judges(graph.calls, call) for call in generations(calls, name)):
        return None
    for call in calls:
        if not isinstance(call, Train) or context.kind(call.role) != "policy" or call.role == source or not pipeline:
            continue
        sampling = sampling_of(graph.calls, call.rows)
        on_policy = sampling and sampling.role == name and has_policy_gradient(call.loss)
        if on_policy or (source is None and context.model_name(call.role) == context.model_name(name)):
            text, _, end = pipeline.span
            closer, sync = Span(text, end - 1, end - 1), f"{name}.sync({call.role})"
            edit = Edit(closer, f"{text.newline * (closer.column > 1)}  {sync}{text.newline}")
            return STALE_GENERATOR(
                f"`{name}` never gets the weights that `{call.role}` learns",
                Label(
                    graph.places[calls[generations_of(calls, name)[0]].id].span,
                    f"samples with the weights of `{source}`" if source else "samples with its first weights",
                ),
                Label(graph.places[call.id].span, f"updates `{call.role}`"),
                help=f"give `{call.role}` a generator of its own" if source else f"add `{sync}` after the update",
                fix=None if source else Fix(f"add `{sync}`", (edit,)),
            )
    return None


def _synced_badly(context: Context, graph: Graph, name: str) -> Iterator[Diagnostic]:
    calls, experiment = list(graph.calls.values()), context.spec.experiment
    syncs = [index for index, call in enumerate(calls) if isinstance(call, Sync) and call.role == name]
    sampled, updates = training_generations(calls, name), updates_of(calls, policy_of(calls, name))
    if not (syncs and sampled and updates):
        return
    sync, update = (graph.places[calls[index].id].span for index in (syncs[-1], updates[-1]))
    if not graph.lags[calls[syncs[-1]].id] and sampled[0] < syncs[0] and syncs[-1] < updates[-1]:
        yield STALE_GENERATOR(
            f"`{name}` syncs before the step's last update, so each step samples with weights that lack it",
            sync,
            Label(update, "comes after the sync"),
            help="move the sync after the update; write `lag = 1` if older weights are meant",
        )
    last = max(horizon(calls[index].guards) for index in syncs)
    afterwards = (*calls[sampled[0]].guards, *calls[updates[-1]].guards, Guard(">", last + 1))
    if 1 <= last < inf and first_step(afterwards, experiment.steps if experiment else None):
        yield STALE_GENERATOR(
            f"`{name}` gets no weights after step {last:,}, though its policy goes on learning",
            sync,
            Label(update, "runs in later steps too"),
            help="move the sync out of its `when` block",
        )
