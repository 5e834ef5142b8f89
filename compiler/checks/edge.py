"""What a role with an edge cannot be combined with."""

from collections.abc import Iterator, Mapping

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.graph.values import Graph
from distrl.compiler.plan.calls import Sync
from distrl.compiler.plan.roles import Edge, ModelRole, Role
from distrl.dsl.diagnostic import Check

UNSUPPORTED_WITH_EDGE = Check(
    "unsupported-with-edge",
    "error",
    """A role with an `edge` uses something that a split model lacks.

    These are cp, vpp, fp16, the experts' auxiliary losses, LoRA with no layer on the edge, and a sync to a
    generator.""",
    example="""
      pool site { device = cpu }
      role actor: policy {
        model = tiny, pool = main, optimizer { lr = 1e-5 }
        edge { pool = site }
    -   parallel { cp = 2 }
      }""",
    context=SUPERVISED,
)


def check_edges(context: Context, graph: Graph, roles: Mapping[str, Role]) -> None:
    spec = context.spec
    for name, role in roles.items():
        if not isinstance(role, ModelRole) or role.edge is None:
            continue
        edge = spec.mark(f"{name}.edge")
        for key, what, help in _unsupported(name, role, role.edge):
            message = f"`{name}` has an edge, and so cannot use {what}"
            context.report(UNSUPPORTED_WITH_EDGE(message, spec.mark(key), edge, help=help))
        for call in graph.calls.values():
            if isinstance(call, Sync) and call.role == name:
                message = f"`{name}` has an edge, and so cannot take the weights of `{call.source}`"
                context.report(UNSUPPORTED_WITH_EDGE(message, graph.places[call.id].span, edge, help="remove the sync"))
            elif isinstance(call, Sync) and call.source == name:
                message = f"`{name}` has an edge, and so cannot sync its weights to `{call.role}`"
                help = "sample from the model that `distrl export` writes"
                context.report(UNSUPPORTED_WITH_EDGE(message, graph.places[call.id].span, edge, help=help))


def _unsupported(name: str, role: ModelRole, edge: Edge) -> Iterator[tuple[str, str, str]]:
    """The key, the feature and the help."""
    for size in ("cp", "vpp"):
        if (value := getattr(role.parallel, size)) > 1:
            yield f"{name}.parallel.{size}", f"{size} = {value:,}", "spread the role with `dp`, `tp` or `pp`"
    if role.dtype == "fp16" and role.training:
        yield f"{role.model}.dtype", "fp16, whose loss scale both sides would share", "set `dtype` to bf16 or fp32"
    for setting in ("moe_aux_loss_coeff", "moe_z_loss_coeff"):
        if role.megatron.get(setting):
            yield f"{name}.megatron.{setting}", f"`{setting}`", "remove it"
    if role.training and role.training.lora and not edge.first_layers + edge.last_layers:
        yield f"{name}.lora", "LoRA while the edge has no layer to adapt", "keep at least one layer on the edge"
