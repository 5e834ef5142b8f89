"""Says why a layout is illegal, with the arithmetic."""

from typing import NamedTuple

from distrl.compiler.cost.base import Width
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.layout.legality import Rule
from distrl.compiler.plan.architecture import Shape
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.wording import counted
from distrl.dsl.diagnostic import Check

_MIXTURE = """
      model tiny {
        family = mixtral, layers = 4, hidden = 64, heads = 4, experts = 6, top_k = 2, vocab = 256, context = 128
      }"""
_HYBRID = """
      model tiny { family = qwen3_5, layers = 4, hidden = 64, heads = 4, vocab = 256, context = 128 }"""


def _example(wrong: str, right: str, before: str = "") -> str:
    return f"""{before}
      role actor: policy {{
        model = tiny, pool = main, optimizer {{ lr = 1e-5 }}
    -   parallel {{ {wrong} }}
    +   parallel {{ {right} }}
      }}"""


UNFILLED_POOL = Check(
    "unfilled-pool",
    "error",
    """A role's parallel sizes do not multiply to its devices.

    dp x tp x pp x cp is the number of ranks, one for each device. Left out, `dp` is what the others leave. `ep` and
    `vpp` are no factors: they regroup the same ranks.""",
    example=_example("dp = 3, tp = 2", "tp = 2", "\n      pool main { devices_per_node = 4, device = cpu }"),
    context=SUPERVISED,
)
TENSOR_SPLIT = Check(
    "tensor-split",
    "error",
    """A model's heads or feed-forward width cannot be cut over its tensor-parallel ranks.

    The heads and `ffn` divide by tp. The KV heads divide by tp, or tp by them, in which case ranks share a KV head. A
    delta net's key heads and a shared expert's width divide by tp too. An
    expert's `ffn` divides by `expert_tp` instead. The vocabulary and the rows' lengths are padded to fit.""",
    example=_example("tp = 3", "tp = 2", "\n      pool main { devices_per_node = 6, device = cpu }"),
    context=SUPERVISED,
)
UNEVEN_STAGES = Check(
    "uneven-stages",
    "error",
    """A model's layers do not divide over its pp x vpp stages, and no split is given.

    `layers = [..]` in `parallel` gives each stage's count. Layers that an `edge` holds are not among them.""",
    example=_example(
        "pp = 3", "pp = 3, layers = [1, 2, 1]", "\n      pool main { devices_per_node = 3, device = cpu }"
    ),
    context=SUPERVISED,
)
BAD_STAGE_LIST = Check(
    "bad-stage-list",
    "error",
    "`layers` in `parallel` needs one count for each of the pp x vpp stages, and they add up to the role's layers.",
    example=_example("pp = 2, layers = [2, 1]", "pp = 2, layers = [3, 1]"),
    context=SUPERVISED,
)
NOTHING_TO_INTERLEAVE = Check(
    "nothing-to-interleave",
    "error",
    "`vpp` interleaves chunks of layers between pipeline stages, so it needs a `pp` of 2 or more.",
    example=_example("vpp = 2", "pp = 2, vpp = 2"),
    context=SUPERVISED,
)
NO_EXPERTS = Check(
    "no-experts",
    "error",
    "`ep` or `expert_tp` is above 1 for a dense model, which has no experts to spread.",
    example=_example("ep = 2", "tp = 2"),
    context=SUPERVISED,
)
EXPERT_SPLIT = Check(
    "expert-split",
    "error",
    """A mixture's experts cannot be spread as `ep` says.

    The experts divide by `ep`, and the dp x tp x cp ranks of one pipeline stage by ep x expert_tp.""",
    example=_example("ep = 4", "ep = 2", _MIXTURE),
    context=SUPERVISED,
)
RECURRENT_SPLIT = Check(
    "recurrent-split",
    "error",
    "`cp` is above 1 for a model with gated delta nets, whose state passes from each token of a row to the next.",
    example=_example("cp = 2", "tp = 2", _HYBRID),
    context=SUPERVISED,
)


class Fault(NamedTuple):
    check: Check
    size: str  # the key of `parallel` that is blamed
    message: str
    sizes: tuple[str, ...] = ()  # the other keys of `parallel` that contribute
    model_keys: tuple[str, ...] = ()
    note: str | None = None


def grid_fault(rule: Rule, sizes: Parallel, split: tuple[int, ...]) -> Fault | None:
    """Those that need no shape."""
    if rule == "lone_stage":
        return Fault(
            NOTHING_TO_INTERLEAVE, "vpp", f"vpp = {sizes.vpp} interleaves pipeline stages, and pp = 1", ("pp",)
        )
    if rule == "stage_count":
        message = f"`layers` lists {counted(len(split), 'stage')}, and there are {_stages(sizes)}"
        return Fault(BAD_STAGE_LIST, "layers", message, ("pp", "vpp"))
    if rule == "expert_grid":
        ranks, ep, expert_tp = sizes.dp * sizes.tp * sizes.cp, sizes.ep, sizes.expert_tp
        spread = f"ep {ep:,} x expert_tp {expert_tp:,} = {ep * expert_tp:,}" if expert_tp > 1 else f"ep = {ep:,}"
        return Fault(
            EXPERT_SPLIT,
            "ep" if ep > 1 else "expert_tp",
            f"{spread} does not divide the {counted(ranks, 'rank')} of a pipeline stage",
            ("expert_tp", "dp", "tp", "cp", "pp"),
            note=f"a stage has dp {sizes.dp:,} x tp {sizes.tp:,} x cp {sizes.cp:,} = {counted(ranks, 'rank')}",
        )
    return None


def shape_fault(rule: Rule, shape: Shape, sizes: Parallel, split: tuple[int, ...], edge_layers: int) -> Fault:
    layers = shape.layers - edge_layers
    edge = f"{shape.layers:,} layers - {edge_layers:,} on the edge = {layers:,}" if edge_layers else None
    match rule:
        case Width():
            message = rule.message.format(value=f"{rule.value:,}", split=f"{rule.size} = {getattr(sizes, rule.size):,}")
            return Fault(EXPERT_SPLIT if rule.size == "ep" else TENSOR_SPLIT, rule.size, message, (), rule.model_keys)
        case "no_cp":
            message = f"cp = {sizes.cp:,} cuts rows apart, and the delta nets of {shape.family} read them in order"
            return Fault(RECURRENT_SPLIT, "cp", message, (), ("family",))
        case "no_experts":
            size = "ep" if sizes.ep > 1 else "expert_tp"
            message = f"{size} = {getattr(sizes, size):,} spreads experts, and a {shape.family} model has none"
            return Fault(NO_EXPERTS, size, message, ("expert_tp",), ("family",))
        case "layers":
            size = "pp" if layers % sizes.pp else "vpp"
            message = f"{counted(layers, 'layer')} cannot be cut evenly into {_stages(sizes)}"
            return Fault(UNEVEN_STAGES, size, message, ("pp", "vpp"), ("layers",), edge)
    total = f"{' + '.join(map(str, split))} = {sum(split):,}" if 1 < len(split) <= 32 else None
    message = f"the stages hold {counted(sum(split), 'layer')}, and there are {layers:,} to place"
    return Fault(BAD_STAGE_LIST, "layers", message, (), ("layers",), "; ".join(filter(None, (total, edge))) or None)


def _stages(sizes: Parallel) -> str:
    stages = counted(sizes.pp * sizes.vpp, "stage")
    return f"pp {sizes.pp:,} x vpp {sizes.vpp:,} = {stages}" if sizes.vpp > 1 else f"pp = {stages}"
