"""Turns a role's written sizes into a layout, or into one diagnostic for each size that is wrong."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.layout.explain import UNEVEN_STAGES, UNFILLED_POOL, Fault, grid_fault, shape_fault
from distrl.compiler.layout.legality import SIZES, broken_rules, broken_widths, divisors, even_split, legal_layouts
from distrl.compiler.marks import size_marks
from distrl.compiler.plan.architecture import Architecture, Shape
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.wording import counted
from distrl.compiler.words import listed, nearest
from distrl.dsl.diagnostic import Check, Diagnostic, Label, Refusal
from distrl.dsl.edit import set_keys

NO_LEGAL_LAYOUT = Check(
    "no-legal-layout",
    "error",
    "No choice for the `auto` sizes fills the role's devices and suits its model.",
    example="""
      pool main { devices_per_node = 3, device = cpu }
      role actor: policy {
        model = tiny, pool = main, optimizer { lr = 1e-5 }
    -   parallel { dp = 1, tp = auto }
    +   parallel { tp = auto }
      }""",
    context=SUPERVISED,
)
_FACTORS = ("dp", "tp", "pp", "cp")
_Remedy = dict[str, int | list[int]]


class Request(NamedTuple):
    """A layout as the spec asks for it."""

    owner: str  # the key of the block that has the `pool`
    block: str  # the key of the block that has the sizes
    model: str | None
    architecture: Architecture | None
    devices: int
    fixed: Mapping[str, int]  # dp, if it is not written, and the `auto` sizes are absent
    split: tuple[int, ...] | None = None
    edge_layers: int = 0

    @property
    def shape(self) -> Shape | None:
        return self.architecture.shape if self.architecture else None

    @property
    def open_sizes(self) -> frozenset[str]:
        """Those that a search chooses."""
        free = frozenset(SIZES) - self.fixed.keys()
        return free if free - {"dp"} else frozenset()

    def layers(self, parallel: Parallel) -> tuple[int, ...] | None:
        """Each stage's layers, or None if these sizes are illegal."""
        if self.shape is None or broken_rules(self.architecture, parallel, self.split, self.edge_layers):
            return None
        return self.split or even_split(self.shape.layers - self.edge_layers, parallel)


def resolve_layout(context: Context, request: Request) -> Parallel:
    """With `auto` sizes, any legal layout."""
    _, _, _, architecture, devices, fixed, split, edge_layers = request
    shape = request.shape
    if layout := next(legal_layouts(architecture, devices, fixed, split, edge_layers), None):
        return layout
    by_size: dict[str, list[Fault]] = {}
    for fault in _faults(context, request):
        by_size.setdefault(fault.size, []).append(fault)
    for faults in by_size.values():
        context.report(_diagnostic(context, request, faults, list(_remedies(context, request, faults))))
    if by_size:
        raise Refusal
    given = listed(f"{size} = {value:,}" for size, value in fixed.items() if value > 1 or size == "dp")
    raise Refusal(
        NO_LEGAL_LAYOUT(
            f"no choice of {listed(sorted(request.open_sizes))} lays `{request.owner}` out "
            f"on {counted(devices, 'device')}{f' with {given}' if given else ''}",
            context.spec.mark(request.block),
            _device_marks(context, request),
            notes=[f"`{request.model}` has {shape.heads:,} heads and {shape.layers:,} layers"] if shape else [],
            help="leave more sizes `auto`, or change the number of devices",
        )
    )


def report_widths(context: Context, request: Request) -> None:
    """What is wrong whatever the role's devices and its other sizes turn out to be."""
    if (architecture := request.architecture) is None:
        return
    shape, sizes = architecture.shape, Parallel(**{"dp": 1, **request.fixed})
    by_size: dict[str, list[Fault]] = {}
    for rule in broken_widths(architecture, sizes):
        fault = shape_fault(rule, shape, sizes, (), 0)
        by_size.setdefault(fault.size, []).append(fault)
    for size, faults in by_size.items():
        tried = divisors({"tp": shape.heads, "ep": shape.experts or 1, "expert_tp": shape.ffn, "cp": 1}[size])
        legal = [value for value in tried if not any(broken_widths(architecture, Parallel(**{"dp": 1, size: value})))]
        remedies: list[_Remedy] = [{size: value} for value in nearest(getattr(sizes, size), legal)]
        context.report(_diagnostic(context, request, faults, remedies))


def _sizes(request: Request) -> Parallel:
    """With 1 for each `auto`."""
    left = request.devices // prod(request.fixed.get(size, 1) for size in _FACTORS[1:])
    return Parallel(**{"dp": max(left, 1), **request.fixed})


def _faults(context: Context, request: Request) -> list[Fault]:
    sizes, split, free = _sizes(request), request.split or (), request.open_sizes
    taken = prod(request.fixed.get(size, 1) for size in _FACTORS)
    fills = taken == request.devices if request.fixed.keys() >= set(_FACTORS) else request.devices % taken == 0
    faults = []
    for rule in broken_rules(request.architecture, sizes, request.split, request.edge_layers):
        fault = grid_fault(rule, sizes, split)
        if fault is None and request.shape:
            fault = shape_fault(rule, request.shape, sizes, split, request.edge_layers)
        elif fault is None or not free.isdisjoint(fault.sizes) or (rule == "expert_grid" and not fills):
            continue
        faults.append(fault)
    return faults if fills else [*faults, _unfilled(context, request, taken, {fault.size for fault in faults})]


def _unfilled(context: Context, request: Request, taken: int, blamed: set[str]) -> Fault:
    fixed, devices = request.fixed, request.devices
    factors = [size for size in _FACTORS if size in fixed and (fixed[size] > 1 or size == "dp")] or ["tp"]

    def suspicion(size: str) -> tuple[bool, ...]:
        overridden = context.spec.span(f"{request.block}.{size}").source not in context.spec.files
        return (
            size in blamed and devices % (taken // fixed[size]) == 0,
            devices % fixed[size] != 0,
            size == "dp",
            overridden,
        )

    product = " x ".join(f"{size} {fixed[size]:,}" for size in factors) if len(factors) > 1 else factors[0]
    if fixed.keys() >= set(_FACTORS):
        message = f"{product} = {counted(taken, 'rank')}, and the role has {counted(devices, 'device')}"
    else:
        message = f"{product} = {taken:,} does not divide the role's {counted(devices, 'device')}"
    return Fault(UNFILLED_POOL, max(factors, key=suspicion), message, tuple(factors))


def _diagnostic(context: Context, request: Request, faults: list[Fault], remedies: list[_Remedy]) -> Diagnostic:
    spec, first = context.spec, faults[0]
    marks = spec.mark(f"{request.block}.{first.size}")
    for fault in faults:
        keys = [f"{request.block}.{size}" for size in fault.sizes]
        marks += [mark for key in keys if spec.written(key) for mark in spec.mark(key)]
        for key in fault.model_keys:
            place = f"{request.model}.{key}" if spec.written(f"{request.model}.{key}") else f"{request.model}.source"
            marks += spec.mark(place, f"`{request.model}` has {key} = {getattr(request.shape, key)}")
        if fault.check is UNFILLED_POOL or "dp" in fault.sizes:
            marks += _device_marks(context, request)
    options = [listed(f"{size} = {value}" for size, value in remedy.items()) for remedy in remedies]
    return first.check(
        f"in `{request.owner}`, {first.message}",
        marks,
        notes=[*(fault.note for fault in faults if fault.note), *(f"also, {fault.message}" for fault in faults[1:])],
        help=f"use {', or '.join(options)}" if options else "change the sizes, or the number of devices",
        fix=set_keys(spec, {f"{request.block}.{size}": value for size, value in remedies[0].items()})
        if remedies
        else None,
    )


def _remedies(context: Context, request: Request, faults: list[Fault]) -> Iterator[_Remedy]:
    """Changes that mend these faults and make no others: an uneven split, or the nearest legal values."""
    size, sizes = faults[0].size, _sizes(request)
    layers = request.shape.layers - request.edge_layers if request.shape else 0
    stages = sizes.pp * sizes.vpp
    if size == "layers" or all(fault.check is UNEVEN_STAGES for fault in faults):
        if stages <= min(layers, 32):
            yield {"layers": _balanced(layers, stages)}
        if size == "layers":
            return
    others = {fault.size for fault in _faults(context, request)} - {size}
    legal: dict[int, _Remedy] = {}
    for value in divisors(max(layers, 1) if size == "vpp" else request.devices):
        changes = {size: value}
        if size in _FACTORS[1:] and request.fixed.keys() >= set(_FACTORS):
            replica = replace(sizes, dp=1, **changes).world
            changes |= {} if replica * sizes.dp == request.devices else {"dp": max(request.devices // replica, 1)}
        trial = request._replace(fixed={**request.fixed, **changes})
        if {fault.size for fault in _faults(context, trial)} <= others:
            legal[value] = dict(changes)
    yield from (legal[value] for value in nearest(getattr(sizes, size), legal))


def _balanced(layers: int, stages: int) -> list[int]:
    """The end stages hold the embedding and the head too, so the spare layers go to those between."""
    each, spare = divmod(layers, stages)
    first = (stages - spare) // 2
    return [each + (first <= stage < first + spare) for stage in range(stages)]


def _device_marks(context: Context, request: Request) -> list[Label]:
    pools = dict.fromkeys(part.pool for part in context.devices[request.owner])
    own = context.spec.mark(f"{request.owner}.pool", counted(request.devices, "device"))
    return own + [mark for pool in pools for mark in size_marks(context, pool)]
