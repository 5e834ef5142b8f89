"""Pools, and the devices that each role takes from them."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import NamedTuple

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.marks import size_marks
from distrl.compiler.placement.devices import describe, joined, overlap
from distrl.compiler.plan.devices import DEVICES
from distrl.compiler.plan.placement import Pool, Slice, Speeds
from distrl.compiler.plan.wording import counted
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.schema import blocks
from distrl.dsl.schema.roles import PlacedRole
from distrl.dsl.values import PoolSlice

BAD_SLICE = Check(
    "bad-slice",
    "error",
    """A slice of a pool is empty or runs past its end, or a role takes a device twice.

    `main[4:8]` is devices 4 to 7, counted from 0, node by node. A role and its `edge` need different devices.""",
    example="""
      pool main { devices_per_node = 4, device = cpu }
    - role actor: policy { model = tiny, pool = main[2:6], optimizer { lr = 1e-5 } }
    + role actor: policy { model = tiny, pool = main[0:4], optimizer { lr = 1e-5 } }""",
    context=SUPERVISED,
)
MIXED_DEVICES = Check(
    "mixed-devices",
    "error",
    "A role's devices are partly CPUs and partly GPUs. Its ranks form one torch world, on gloo or on NCCL.",
    example="""
      pool main { devices_per_node = 4, device = h100 }
    - pool spare { devices_per_node = 4, device = cpu }
    + pool spare { devices_per_node = 4, device = h100 }
      role actor: policy { model = tiny, pool = main + spare, optimizer { lr = 1e-5 } }""",
    context=SUPERVISED,
)
BAD_LABEL = Check(
    "bad-label",
    "error",
    """A pool asks for a node label that Ray does not allow, so no node could ever have it.

    Keys and values have at most 63 letters, digits, `-`, `_` and `.`, and start and end with a letter or a digit.""",
    example="""
    - pool main { device = cpu, labels { site = "north wing" } }
    + pool main { device = cpu, labels { site = "north-wing" } }""",
    context=SUPERVISED,
)
_LABEL = re.compile(r"([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?")


class FoundDevice(NamedTuple):
    """What a launch found for a pool whose `device` is `auto`."""

    device: str
    memory_bytes: int | None


def resolve_pools(context: Context, found: Mapping[str, FoundDevice]) -> None:
    spec = context.spec
    for name, block in spec.pools.items():
        context.pools[name] = _pool(block, found.get(name))
        for key, value in block.labels.items():
            if wrong := [text for text in (key, value) if not _LABEL.fullmatch(text)]:
                help = "use up to 63 letters, digits, `-`, `_` and `.`, with a letter or a digit at each end"
                message = f"Ray allows no node label with `{wrong[0][:80]}` in it"
                context.report(BAD_LABEL(message, spec.mark(f"{name}.labels.{key}"), help=help))
    for name, role in spec.roles.items():
        if isinstance(role, PlacedRole):
            with context.attempt():
                context.devices[name] = _devices(context, name, role.pool)
        if edge := getattr(role, "edge", None):
            with context.attempt():
                context.devices[f"{name}.edge"] = _edge_devices(context, name, edge.pool)


def _pool(block: blocks.Pool, found: FoundDevice | None) -> Pool:
    named = DEVICES["cpu" if block.device == "auto" else block.device]
    device, memory = found if found and block.device == "auto" else (named.name, named.memory_bytes)
    return Pool(
        nodes=block.node_sizes,
        device=device,
        assumed=block.device == "auto" and found is None,
        memory_bytes=block.memory or memory,
        cpus_per_device=float(block.cpus_per_device),
        labels=dict(block.labels),
        speeds=Speeds(**dict(block.speeds)),
    )


def _devices(context: Context, key: str, written: Sequence[PoolSlice]) -> tuple[Slice, ...]:
    if any(part.pool not in context.pools for part in written):
        raise Refusal
    parts = [(_slice(context, key, part), part.span) for part in written]
    for (first, first_span), (second, second_span) in combinations(parts, 2):
        if twice := overlap(first, second):
            message = f"`{key}` takes {describe([twice], context.pools)} twice"
            raise Refusal(BAD_SLICE(message, second_span, first_span, help="each device holds one rank of a role"))
        pools = [context.pools[part.pool] for part in (first, second)]
        if (pools[0].device == "cpu") != (pools[1].device == "cpu") and not any(pool.assumed for pool in pools):
            message = f"`{key}` spans {pools[0].device} in `{first.pool}` and {pools[1].device} in `{second.pool}`"
            marks = (context.spec.mark(f"{part.pool}.device") for part in (first, second))
            raise Refusal(MIXED_DEVICES(message, context.spec.mark(f"{key}.pool"), *marks))
    return joined(part for part, _ in parts)


def _slice(context: Context, key: str, part: PoolSlice) -> Slice:
    size = sum(context.pools[part.pool].nodes)
    start, stop = part.start or 0, size if part.stop is None else part.stop
    marks = [Label(part.span), *context.spec.mark(f"{key}.pool")[1:]]
    if stop > size or start >= size:
        width = min(max(stop - start, 1), size)
        raise Refusal(
            BAD_SLICE(
                f"`{part.pool}[{start}:{stop}]` runs past the end of a pool of {counted(size, 'device')}",
                marks,
                size_marks(context, part.pool),
                notes=[f"its devices are numbered 0 to {size - 1:,}, and a slice's end is not in it"],
                help=f"the last {counted(width, 'device')}: `{part.pool}[{size - width}:{size}]`",
            )
        )
    if start >= stop:
        message = f"`{part.pool}[{start}:{stop}]` holds no device"
        raise Refusal(BAD_SLICE(message, marks, help="write the first device, and then one past the last"))
    return Slice(part.pool, start, stop)


def _edge_devices(context: Context, role: str, written: Sequence[PoolSlice]) -> tuple[Slice, ...]:
    devices = _devices(context, f"{role}.edge", written)
    for own, edge in product(context.devices.get(role, ()), devices):
        if both := overlap(own, edge):
            message = f"`{role}` and its edge both take {describe([both], context.pools)}"
            marks = (context.spec.mark(key) for key in (f"{role}.edge.pool", f"{role}.pool"))
            raise Refusal(BAD_SLICE(message, *marks, help="give the edge devices of its own"))
    return devices
