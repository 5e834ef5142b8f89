"""Where a policy can replay its sampler's choices of experts."""

from collections.abc import Mapping

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.values import Graph
from distrl.compiler.plan.calls import Sync
from distrl.compiler.plan.roles import ModelRole, Role
from distrl.dsl.diagnostic import Check

NOTHING_TO_REPLAY = Check(
    "nothing-to-replay",
    "error",
    "`replay_routing` needs a mixture of experts, and a generator that syncs from the policy.",
    example="""
    - role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-5 }, replay_routing = true }
    + role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-5 } }""",
    context=REINFORCED,
)


def check_replay(context: Context, graph: Graph, roles: Mapping[str, Role]) -> None:
    sources = {
        call.source
        for call in graph.calls.values()
        if isinstance(call, Sync) and context.kind(call.role) == "generator"
    }
    for name, role in roles.items():
        if not isinstance(role, ModelRole) or not role.replays_routing:
            continue
        if not context.models[role.model].architecture.experts:
            cause = f"`{role.model}` has no experts"
        elif graph.complete and graph.calls and name not in sources:
            cause = "no generator syncs from it"
        else:
            continue
        marks = context.spec.mark(f"{name}.replay_routing")
        context.report(NOTHING_TO_REPLAY(f"`{name}` has no routing to replay: {cause}", marks, help="remove it"))
