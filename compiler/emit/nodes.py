"""The machines that a plan asks a scheduler for: one for each node of each pool."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from distrl.compiler.emit.text import NoLaunch
from distrl.compiler.plan.plan import Plan

_WORD = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"


@dataclass(frozen=True, kw_only=True)
class NodeGroup:
    pool: str
    count: int
    devices: int  # on each node, as `gpus` and `cpus` are
    gpus: int
    cpus: int
    labels: dict[str, str]
    holds_data: bool  # data stays on it, so its labels must describe the machines and not just name them
    is_edge: bool  # it holds data and the ends of a split role, and nothing that needs the common disk


def node_groups(plan: Plan) -> list[NodeGroup]:
    """A pool's nodes of equal size are one group."""
    used = _pools_of(plan, plan.process_sets)
    holding = {data.stays_on for data in plan.data.values()}
    roles = plan.model_roles.values()
    edges = _pools_of(plan, (part.processes for part in plan.parts.values() if part.on_edge))
    edges -= _pools_of(plan, (role.processes for role in roles if role.training or role.generation))
    return [
        NodeGroup(
            pool=name,
            count=count,
            devices=devices,
            gpus=0 if pool.device == "cpu" else devices,
            # One more, for Ray itself and for whatever reads the data.
            cpus=math.ceil(devices * pool.cpus_per_device) + 1,
            labels=_labels(name, pool.labels),
            holds_data=name in holding,
            is_edge=name in holding & edges,
        )
        for name, pool in plan.pools.items()
        if name in used | holding
        for devices, count in Counter(pool.nodes).items()
    ]


def _pools_of(plan: Plan, process_sets: Iterable[str]) -> set[str]:
    return {part.pool for name in process_sets for part in plan.process_sets[name].devices}


def assumed_pools(plan: Plan) -> list[str]:
    """Comments for a launch that asks for no GPU only because the spec names none."""
    if any(pool.assumed for pool in plan.pools.values()):
        return [
            "A pool with `device = auto` was compiled for CPUs. To ask for GPUs, name the device and compile again."
        ]
    return []


def _labels(pool: str, labels: dict[str, str]) -> dict[str, str]:
    for key, value in labels.items():
        if not re.fullmatch(rf"(?:{_WORD}/)?{_WORD}", key) or not re.fullmatch(rf"(?:{_WORD})?", value):
            raise NoLaunch(
                f"Ray cannot give a node the label {key!r} = {value!r} of pool {pool!r}: a label has at most 63 "
                "letters, digits, '-', '_' and '.', and starts and ends with a letter or digit"
            )
    # Ray sets its own labels.
    return {key: value for key, value in labels.items() if not key.startswith("ray.io/")}
