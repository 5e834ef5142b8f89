"""Declarations that nothing uses, and roles that never learn."""

from itertools import pairwise

from distrl.compiler.checks.staleness import check_generator
from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.graph.arguments import WRONG_TYPE
from distrl.compiler.graph.methods import WRONG_METHOD
from distrl.compiler.graph.syncs import BAD_SYNC
from distrl.compiler.graph.values import Graph
from distrl.compiler.graph.workers import BAD_DISPATCH
from distrl.compiler.lower.syncs import updates_of
from distrl.compiler.placement.devices import describe, joined, overlap
from distrl.compiler.plan.calls import Draw, Generate, Sync
from distrl.compiler.plan.graph import role_of
from distrl.compiler.plan.placement import Slice
from distrl.compiler.plan.wording import counted
from distrl.dsl import syntax
from distrl.dsl.checks import UNKNOWN_NAME
from distrl.dsl.diagnostic import Check
from distrl.dsl.source import Source
from distrl.dsl.tokens import tokenize

UNUSED = Check(
    "unused",
    "warning",
    """A role that the pipeline never calls, or data, a model or a pool that nothing uses.

    An unused role still takes its devices and memory. What an imported file declares may go unused.""",
    example="""
      role anchor: reference { model = tiny, pool = main }
    - pipeline { actor.train(chats, loss = cross_entropy()) }
    + pipeline { actor.train(chats, loss = cross_entropy() + 0.1 * kl(anchor.log_probs(chats))) }""",
    context=SUPERVISED,
)
IDLE_DEVICES = Check(
    "idle-devices",
    "warning",
    "No role is on some of a pool's devices. A run reserves the whole pool.",
    example="""
      pool main { devices_per_node = 4, device = cpu }
    - role actor: policy { model = tiny, pool = main[0:2], optimizer { lr = 1e-5 } }
    + role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-5 } }""",
    context=SUPERVISED,
)
NEVER_TRAINED = Check(
    "never-trained",
    "warning",
    "The pipeline uses a policy or a critic, but never trains it. A `reference` gives log-probs with less memory.",
    example="""
    - pipeline { report(likelihood = actor.log_probs(chats)) }
    + pipeline { actor.train(chats, loss = cross_entropy()) }""",
    context=SUPERVISED,
)


def called_roles(graph: Graph) -> set[str]:
    calls = graph.calls.values()
    named = {role_of(call) for call in calls} | {call.source for call in calls if isinstance(call, Sync)}
    named |= {call.environment for call in calls if isinstance(call, Generate)}
    return set(filter(None, named))


def check_usage(context: Context, graph: Graph) -> None:
    """Only for a spec whose declarations and pipeline could all be read."""
    spec, calls, called = context.spec, list(graph.calls.values()), called_roles(graph)
    placed = [part for devices in context.devices.values() for part in devices]
    used = called | {call.data for call in calls if isinstance(call, Draw)} | set(map(context.model_name, spec.roles))
    for role in spec.roles.values():
        sides = (role, getattr(role, "edge", None))
        used |= {part.pool for side in sides for part in getattr(side, "pool", ())}
    used |= {data.stays_on for data in spec.data.values()}
    reasons = {"role": "the pipeline never calls", "data": "the pipeline never reads"}
    for name in (*spec.roles, *spec.data, *spec.models, *spec.pools):
        keyword = spec.declared[name].keyword
        if name not in used and context.is_own(name):
            message = f"{reasons.get(keyword, 'no role uses')} {keyword} `{name}`"
            context.report(UNUSED(message, spec.span(name), help="use it, or remove it"))
    for name in (name for name in spec.roles if name in called):
        if context.kind(name) in ("policy", "critic") and not updates_of(calls, name):
            help = f"add `{name}.train(..)`" + (", or make it a `reference`" if context.kind(name) == "policy" else "")
            context.report(NEVER_TRAINED(f"{context.kind(name)} `{name}` is never trained", spec.span(name), help=help))
        elif any(isinstance(call, Generate) and call.role == name for call in calls):
            check_generator(context, graph, name)
        elif context.kind(name) == "generator":
            message = f"`{name}` gets weights, but never generates"
            context.report(UNUSED(message, spec.span(name), help="use it, or remove it"))
    if spec.ok and not context.error_count:
        for pool in context.pools:
            _check_idle_devices(context, pool, [part for part in placed if part.pool == pool])


def check_unmentioned(context: Context, pipeline: syntax.Pipeline) -> None:
    """For a pipeline with mistakes. Where one is a wrong name, that name may have been meant for the unused role."""
    spec = context.spec
    misnamings = {check.code for check in (UNKNOWN_NAME, WRONG_METHOD, WRONG_TYPE, BAD_SYNC, BAD_DISPATCH)}
    if any(each.code in misnamings for each in context.diagnostics):
        return
    mentioned = {token.text for token in tokenize(Source("", pipeline.span.text))}
    for name in spec.roles:
        if name not in mentioned and context.is_own(name):
            context.report(
                UNUSED(f"the pipeline never calls role `{name}`", spec.span(name), help="use it, or remove it")
            )


def _check_idle_devices(context: Context, pool: str, taken: list[Slice]) -> None:
    cuts = sorted({0, sum(context.pools[pool].nodes), *(end for part in taken for end in (part.start, part.stop))})
    runs = [Slice(pool, start, stop) for start, stop in pairwise(cuts)]
    idle = joined(run for run in runs if not any(overlap(run, part) for part in taken))
    if taken and idle:
        count = counted(sum(part.stop - part.start for part in idle), "device")
        message = f"no role is on {describe(idle, context.pools)}, so the run reserves {count} for nothing"
        context.report(IDLE_DEVICES(message, context.spec.span(pool), help="widen a role's slice, or shrink the pool"))
