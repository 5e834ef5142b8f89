"""Layouts that are legal, and leave devices waiting for much of a step."""

from math import ceil

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.graph.methods import row_factors
from distrl.compiler.graph.values import Graph
from distrl.compiler.marks import size_marks
from distrl.compiler.placement.devices import node_borders
from distrl.compiler.plan.calls import Generate, Infer, Score, Train
from distrl.compiler.plan.graph import judges
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.wording import counted
from distrl.compiler.roles.resolve import Roles
from distrl.dsl.diagnostic import Check, Diagnostic

IDLE_RANKS = Check(
    "idle-ranks",
    "warning",
    """There are too few rows to keep a role's dp ranks busy.

    Any row count is legal: ranks take uneven shares, and one without rows runs weightless filler. This warns when
    more than a third of the role's time goes that way.""",
    example="""
      pool main { devices_per_node = 4, device = cpu }
      data chats: examples { path = "chats.jsonl", batch = 16, max_tokens = 64 }
    - pipeline { actor.train(chats, loss = cross_entropy(), updates = 8) }
    + pipeline { actor.train(chats, loss = cross_entropy(), updates = 4) }""",
    context=SUPERVISED,
)
FEW_MICRO_BATCHES = Check(
    "few-micro-batches",
    "warning",
    """An update has too few micro-batches for its pipeline.

    With `vpp`, their count is filled up to a multiple of pp, and this warns when more than a third is filler. Without
    it, this warns when the stages wait for more than half of the time.""",
    example="""
      role actor: policy {
        model = tiny, pool = main, parallel { pp = 2, vpp = 2 }, optimizer { lr = 1e-5 }
    -   micro_batch = 8
    +   micro_batch = 4
      }""",
    context=SUPERVISED,
)
TP_ACROSS_NODES = Check(
    "tp-across-nodes",
    "warning",
    "A tensor-parallel group spans nodes. It exchanges activations in every layer, so the network sets its pace.",
    example="""
      pool main { nodes = 2, devices_per_node = 2, device = h100 }
    - role actor: policy { model = tiny, pool = main, parallel { tp = 4 }, optimizer { lr = 1e-5 } }
    + role actor: policy { model = tiny, pool = main, parallel { tp = 2, pp = 2 }, optimizer { lr = 1e-5 } }""",
    context=SUPERVISED,
)
_MUCH = 1 / 3


def check_waste(context: Context, graph: Graph, roles: Roles) -> None:
    """What is left to `auto` is the search's to weigh."""
    for key, parallel in roles.layouts.items():
        if "tp" in roles.requests[key].fixed and roles.requests[key].model:
            _check_nodes(context, key, roles.requests[key].block, parallel.tp)
    warned = set()
    for call in graph.calls.values():
        if not isinstance(call, Generate | Infer | Score | Train) or call.role not in roles.layouts:
            continue
        # An evaluation is a small part of the run, however it is spread.
        if (
            judges(graph.calls, call)
            or call.role in warned
            or roles.requests[call.role].open_sizes
            or (call.guards and not isinstance(call, Train))
        ):
            continue
        if diagnostic := _waste(context, graph, call, roles.layouts[call.role]):
            warned.add(call.role)
            context.report(diagnostic)


def _check_nodes(context: Context, key: str, block: str, tp: int) -> None:
    devices = context.devices[key]
    border = next((rank for rank in node_borders(devices, context.pools) if rank % tp), None)
    if border is not None:
        first = border - border % tp
        context.report(
            TP_ACROSS_NODES(
                f"in `{key}`, tp = {tp:,} spans nodes",
                context.spec.mark(f"{block}.tp"),
                context.spec.mark(f"{key}.pool"),
                *(size_marks(context, part.pool) for part in devices),
                notes=[f"ranks {first:,} to {first + tp - 1:,} form a group, and rank {border:,} starts another node"],
                help="choose a tp that divides each node's share of the role",
            )
        )


def _waste(
    context: Context, graph: Graph, call: Generate | Infer | Score | Train, sizes: Parallel
) -> Diagnostic | None:
    id = call.id if isinstance(call, Generate) else call.samples if isinstance(call, Score) else call.rows
    spec, role, total = context.spec, call.role, graph.result(id).value.rows
    if total is None:
        return None
    updates = call.updates if isinstance(call, Train) else 1
    rows = ceil(total / updates)
    share = ceil(rows / sizes.dp)
    note, factors = row_factors(context, graph, id)
    notes, given = [note], graph.at(call.id, "updates")
    if updates > 1:
        notes.append(f"{counted(total, 'row')} / {updates:,} updates = up to {counted(rows, 'row')} in each")
    marks = [*(spec.mark(given) if given else []), *factors]
    fewer = ", fewer `updates`" if updates > 1 else ""
    if (idle := 1 - rows / (share * sizes.dp)) > _MUCH + 1e-9:
        return IDLE_RANKS(
            f"`{role}` spreads {counted(rows, 'row')} over dp = {sizes.dp:,} ranks, which wait {idle:.0%} of the time",
            graph.places[call.id].span,
            marks,
            spec.mark(f"{role}.parallel.dp", f"dp = {sizes.dp:,}"),
            notes=notes,
            help=f"use a larger batch{fewer} or a smaller dp",
        )
    if not isinstance(call, Train):
        return None
    limit = None if role in spec.doubtful else getattr(spec.roles[role], "micro_batch", None)
    passes = ceil(share / limit) if isinstance(limit, int) else share
    filled = ceil(passes / sizes.pp) * sizes.pp
    made = counted(passes, "micro-batch", "micro-batches")
    # A token budget can cut the rows into any number of passes, up to one for each.
    if sizes.vpp > 1 and 1 - passes / filled > _MUCH + 1e-9 and (isinstance(limit, int) or passes < sizes.pp):
        message = f"interleaving fills `{role}`'s {made} up to {filled:,}, so {1 - passes / filled:.0%} is filler"
    elif sizes.vpp == 1 and passes < sizes.pp - 1:
        waiting = (sizes.pp - 1) / (passes + sizes.pp - 1)
        message = f"with {made} in an update, the {sizes.pp:,} stages of `{role}` wait {waiting:.0%} of the time"
    else:
        return None
    each = f" / micro_batch {limit:,} = {made}" if isinstance(limit, int) else ""
    keys = [f"{role}.{key}" for key in ("parallel.pp", "parallel.vpp", "micro_batch")]
    return FEW_MICRO_BATCHES(
        message,
        graph.places[call.id].span,
        marks,
        *(spec.mark(key) for key in keys if spec.written(key)),
        notes=[*notes, f"{counted(rows, 'row')} / dp {sizes.dp:,} = {share:,} on a rank{each}; pp = {sizes.pp:,}"],
        help=f"use a larger batch{fewer}{', a smaller `micro_batch`' if passes < share else ''} or fewer stages",
    )
