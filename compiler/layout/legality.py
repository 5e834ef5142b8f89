"""Megatron's rules for a layout, as pure functions of sizes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from math import isqrt
from typing import Literal

from distrl.compiler.cost.base import Rank, Width
from distrl.compiler.cost.layers import layer_costs
from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.placement import Parallel

SIZES = ("dp", "tp", "pp", "vpp", "cp", "ep", "expert_tp")

Rule = Width | Literal["no_experts", "no_cp", "expert_grid", "lone_stage", "layers", "stage_count", "stage_sum"]


def broken_rules(
    architecture: Architecture | None, parallel: Parallel, split: Sequence[int] | None = None, edge_layers: int = 0
) -> list[Rule]:
    """`split` is each stage's layer count, if given. Without a model, the rules that need none are checked."""
    broken: list[Rule] = []
    stages, shape = parallel.pp * parallel.vpp, architecture and architecture.shape
    if architecture:
        broken += broken_widths(architecture, parallel)
    if "no_experts" not in broken and (parallel.dp * parallel.tp * parallel.cp) % (parallel.ep * parallel.expert_tp):
        broken.append("expert_grid")
    if parallel.vpp > 1 and parallel.pp == 1:
        broken.append("lone_stage")
    elif split is not None and len(split) != stages:
        broken.append("stage_count")
    elif shape and split is None and (shape.layers - edge_layers) % stages:
        broken.append("layers")
    if shape and split is not None and sum(split) != shape.layers - edge_layers:
        broken.append("stage_sum")
    return broken


def broken_widths(architecture: Architecture, parallel: Parallel) -> Iterator[Rule]:
    """Each of these rests on one size alone."""
    for width in _widths(architecture, parallel.tp):
        split = getattr(parallel, width.size)
        if width.value % split and not (width.either_way and split % width.value == 0):
            yield width
    if not architecture.experts and (parallel.ep > 1 or parallel.expert_tp > 1):
        yield "no_experts"
    if parallel.cp > 1 and not all(mixer.splits_tokens for mixer in architecture.mixers):
        yield "no_cp"


@lru_cache(maxsize=256)
def _widths(architecture: Architecture, tp: int) -> tuple[Width, ...]:
    layers = layer_costs(architecture, Rank(Parallel(tp=tp)))
    halves = [*(each.mixer for each in layers), *(each.feed_forward for each in layers)]
    return tuple(dict.fromkeys(width for half in halves for width in half.widths()))


def even_split(layers: int, parallel: Parallel) -> tuple[int, ...]:
    stages = parallel.pp * parallel.vpp
    return (layers // stages,) * stages


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def legal_layouts(
    architecture: Architecture | None,
    devices: int,
    fixed: Mapping[str, int],
    split: Sequence[int] | None = None,
    edge_layers: int = 0,
) -> Iterator[Parallel]:
    """Every legal layout that fills `devices`. Sizes that `fixed` does not name are free."""

    def options(size: str, whole: int) -> list[int]:
        return [fixed[size]] if size in fixed else divisors(whole)

    shape = architecture and architecture.shape
    layers = len(split) if split is not None else shape.layers - edge_layers if shape else 1
    for tp, cp, pp in product(options("tp", devices), options("cp", devices), options("pp", devices)):
        dp, left = divmod(devices, tp * cp * pp)
        if left or fixed.get("dp", dp) != dp:
            continue
        stage = devices // pp if shape and shape.experts else 1
        for vpp, ep, expert_tp in product(
            options("vpp", max(layers // pp, 1)), options("ep", stage), options("expert_tp", stage)
        ):
            parallel = Parallel(dp=dp, tp=tp, pp=pp, vpp=vpp, cp=cp, ep=ep, expert_tp=expert_tp)
            if not broken_rules(architecture, parallel, split, edge_layers):
                yield parallel
