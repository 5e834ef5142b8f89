"""Follows data that `stays_on` a pool through the whole graph."""

import re

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.graph.values import Graph
from distrl.compiler.plan.calls import Call, Generate
from distrl.compiler.plan.graph import role_of
from distrl.compiler.plan.residency import bound_data
from distrl.compiler.plan.roles import is_url
from distrl.dsl.diagnostic import Check, Label
from distrl.dsl.schema.roles import Environment, Policy, Reward
from distrl.dsl.wording import listing

_LOOPBACK = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)", re.IGNORECASE)
_SITE = """
      pool site { device = cpu, labels { site = "clinic" } }
      data chats: examples { path = "chats.jsonl", batch = 16, max_tokens = 64, stays_on = site }
      role actor: policy {
        model = tiny, pool = main, optimizer { lr = 1e-5 }"""

DATA_LEAVES = Check(
    "data-leaves",
    "error",
    """Data that `stays_on` a pool would reach a role on other devices.

    All that is made from its rows is bound too: samples, rewards, log-probs and workers' batches, but not metrics. A
    worker may keep rows, so once it reads some, every batch that it returns is bound. A role with an `edge` on that
    pool may read the data, since only activations and their gradients cross.""",
    example=f"""{_SITE}
    +   edge {{ pool = site }}
      }}""",
    context=SUPERVISED,
)
BARE_EMBEDDINGS = Check(
    "bare-embeddings",
    "warning",
    """An `edge` with `first_layers = 0` sends plain embeddings, from which every token can be looked up.

    So does training with `last_layers = 0`: each position's gradient is then close to the head's row for its label.""",
    example=f"""{_SITE}
    -   edge {{ pool = site, first_layers = 0 }}
    +   edge {{ pool = site, first_layers = 1 }}
      }}""",
    context=SUPERVISED,
)


def check_residency(context: Context, graph: Graph) -> None:
    bound = bound_data(graph.calls.values(), {name: data.stays_on for name, data in context.spec.data.items()})
    reached: dict[str, dict[str, Call]] = {}  # for each role, the first call by which each data reaches it
    for call in graph.calls.values():
        role = role_of(call)
        for data, pool in bound[call.id].items():
            if isinstance(call, Generate) and call.environment:
                _check_servers(context, graph, call, call.environment, data)
            if role and data not in reached.setdefault(role, {}):
                reached[role][data] = call
                _check_reader(context, graph, role, data, pool, reached[role])


def _check_servers(context: Context, graph: Graph, call: Call, environment: str, data: str) -> None:
    spec, block = context.spec, context.spec.roles[environment]
    if isinstance(block, Environment) and any(is_url(it) or it.startswith("${env:") for it in block.mcp):
        message = f"`{data}` stays on `{spec.data[data].stays_on}`, but `{environment}` sends tool calls to a URL"
        marks = spec.mark(f"{environment}.mcp"), graph.places[call.id].span, spec.mark(f"{data}.stays_on")
        context.report(DATA_LEAVES(message, *marks, help="give the server's command, which then starts on that pool"))


def _check_reader(context: Context, graph: Graph, role: str, data: str, home: str, reached: dict[str, Call]) -> None:
    spec, block = context.spec, context.spec.roles[role]
    where = Label(graph.places[reached[data].id].span, f"reads rows of `{data}`"), spec.mark(f"{data}.stays_on")
    if isinstance(block, Environment):  # it runs beside its generator
        return
    if isinstance(block, Reward):
        if block.judge and is_url(block.judge) and not _LOOPBACK.match(block.judge):
            message, help = f"`{data}` stays on `{home}`, but `{role}` sends its rows to a URL", "judge on that pool"
            context.report(DATA_LEAVES(message, *where, spec.mark(f"{role}.judge"), help=help))
        first = next(iter(reached))
        if spec.data[first].stays_on != home:
            message = f"`{role}` scores `{first}` on `{spec.data[first].stays_on}`, and `{data}` stays on `{home}`"
            help = "declare a reward role for each"
            context.report(DATA_LEAVES(message, *where, spec.mark(f"{first}.stays_on"), help=help))
        return
    edge = getattr(block, "edge", None)
    key = f"{role}.edge" if edge else role
    if outside := dict.fromkeys(part.pool for part in (edge or block).pool if part.pool != home):
        can_split = "edge" in type(block).model_fields and not edge
        context.report(
            DATA_LEAVES(
                f"`{data}` stays on `{home}`, but its rows reach `{key}` on {listing(outside)}",
                *where,
                spec.mark(f"{key}.pool", f"outside `{home}`"),
                help=f"put `{key}` on `{home}`" + (f", or its ends: `edge {{ pool = {home} }}`" if can_split else ""),
            )
        )
    elif edge and not edge.first_layers:
        message = f"`{role}` sends the plain embeddings of `{data}` out of `{home}`, and they give its tokens away"
        marks = spec.mark(f"{key}.first_layers"), spec.mark(f"{data}.stays_on")
        context.report(BARE_EMBEDDINGS(message, *marks, help="keep at least one layer on the edge"))
    elif edge and not edge.last_layers and isinstance(block, Policy):
        message = f"`{role}` sends the gradients of its head out of `{home}`, and they give the labels of `{data}` away"
        marks = spec.mark(f"{key}.last_layers"), spec.mark(f"{data}.stays_on")
        context.report(BARE_EMBEDDINGS(message, *marks, help="keep at least one layer before the head on the edge"))
