"""The layouts that each kind of role may ask for."""

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED, SUPERVISED
from distrl.compiler.layout.legality import SIZES
from distrl.compiler.layout.resolve import Request, report_widths
from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.wording import counted
from distrl.compiler.roles.vllm import uses_vllm
from distrl.compiler.words import listed
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.schema import roles

UNSUPPORTED_SIZE = Check(
    "unsupported-size",
    "error",
    """A role's kind cannot use one of its parallel sizes.

    A generator runs with dp and tp, and for a mixture ep and expert_tp. A worker has no layers to split.""",
    example="""
    - role rollout: generator { model = tiny, pool = main, parallel { pp = 2 }, max_new_tokens = 32 }
    + role rollout: generator { model = tiny, pool = main, parallel { tp = 2 }, max_new_tokens = 32 }""",
    context=REINFORCED,
)
BAD_EDGE = Check(
    "bad-edge",
    "error",
    """An `edge` leaves no layer for the role's own pool, or has more replicas than the role.

    Each edge replica serves some of the role's dp replicas in turn.""",
    example="""
      pool site { device = cpu }
      role actor: policy {
        model = tiny, pool = main, optimizer { lr = 1e-5 }
    -   edge { pool = site, first_layers = 2, last_layers = 2 }
    +   edge { pool = site, first_layers = 1, last_layers = 1 }
      }""",
    context=SUPERVISED,
)


def request_of(context: Context, name: str, block: roles.PlacedRole) -> Request:
    fixed = {size: value for size in SIZES if isinstance(value := getattr(block.parallel, size), int)}
    if isinstance(block, roles.Generator):
        fixed = _generator_sizes(context, name, fixed)
    elif isinstance(block, roles.Worker) and block.parallel.layers is not None:
        message = f"`{name}` is a worker, and has no layers to split"
        raise Refusal(UNSUPPORTED_SIZE(message, context.spec.mark(f"{name}.parallel.layers"), help="remove it"))
    architecture, edge = _architecture(context, name), getattr(block, "edge", None)
    shape = architecture and architecture.shape
    if architecture and architecture.on_transformers and not uses_vllm(block):
        fixed = dict.fromkeys(SIZES[1:], 1) | fixed  # `auto` must not choose what the engine lacks
    if name not in context.devices or f"{name}.parallel" in context.spec.doubtful:
        report_widths(context, Request(name, f"{name}.parallel", context.model_name(name), architecture, 0, fixed))
        raise Refusal
    edge_layers = edge.first_layers + edge.last_layers if edge else 0
    if edge:
        fixed = {"cp": 1, "vpp": 1} | fixed  # `auto` must not choose what a split lacks
    if edge and shape and edge_layers >= shape.layers:
        raise Refusal(
            BAD_EDGE(
                f"the edge of `{name}` takes {edge.first_layers:,} + {edge.last_layers:,} = {edge_layers:,} layers "
                f"of {shape.layers:,}, and leaves none for the role's own pool",
                *(context.spec.mark(f"{name}.edge.{key}") for key in ("first_layers", "last_layers")),
                context.spec.mark(f"{context.model_name(name)}.layers", counted(shape.layers, "layer")),
                help=f"keep at most {shape.layers - 1:,} on the edge",
            )
        )
    model, devices = context.model_name(name), _size(context, name)
    return Request(name, f"{name}.parallel", model, architecture, devices, fixed, block.parallel.layers, edge_layers)


def edge_request_of(context: Context, name: str, edge: roles.Edge) -> Request:
    key = f"{name}.edge"
    fixed = dict.fromkeys(SIZES[1:], 1) | {"tp": edge.tp} | ({"dp": edge.dp} if edge.dp else {})
    return Request(key, key, context.model_name(name), _architecture(context, name), _size(context, key), fixed)


def _architecture(context: Context, role: str) -> Architecture | None:
    model = context.models.get(context.model_name(role) or "")
    return model.architecture if model else None


def _size(context: Context, key: str) -> int:
    if key not in context.devices:
        raise Refusal
    return sum(part.stop - part.start for part in context.devices[key])


def _generator_sizes(context: Context, name: str, fixed: dict[str, int]) -> dict[str, int]:
    unused = dict.fromkeys(("pp", "vpp", "cp"), 1)
    if wrong := [size for size in unused if fixed.get(size, 1) > 1]:
        settings = listed(f"{size} = {fixed[size]:,}" for size in wrong)
        raise Refusal(
            UNSUPPORTED_SIZE(
                f"`{name}` has {settings}, and a generator cannot split its layers or its rows' tokens",
                *(context.spec.mark(f"{name}.parallel.{size}") for size in wrong),
                help="spread a large model with `tp`, and a mixture's experts with `ep` or `expert_tp`",
            )
        )
    return fixed | unused
