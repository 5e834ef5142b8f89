"""Chooses the nodes of each pool, or says what the cluster lacks."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from distrl.compiler.plan.placement import Pool as PoolShape
from distrl.compiler.plan.wording import counted
from distrl.runtime.errors import RunError

_MOST_TRIES = 20_000
_MOST_NODES_LISTED = 16


class MissingResources(RunError):
    pass


@dataclass(frozen=True, kw_only=True)
class Node:
    id: str
    address: str
    labels: Mapping[str, str]
    cpus: float
    gpus: int
    free_cpus: float
    free_gpus: int
    memory_bytes: int  # of RAM, as far as it was available when Ray started

    @property
    def gpu_name(self) -> str | None:
        return self.labels.get("ray.io/accelerator-type")

    def has(self, labels: Mapping[str, str]) -> bool:
        return labels.items() <= self.labels.items()


def address_order(node: Node) -> tuple[int, str, str]:
    """10.0.0.2 comes before 10.0.0.10."""
    try:
        return int(ipaddress.ip_address(node.address)), "", node.id
    except ValueError:  # a host name
        return -1, node.address, node.id


def resources(shape: PoolShape, devices: int) -> dict[str, float]:
    return {"CPU": devices * shape.cpus_per_device, "GPU": 0 if shape.device == "cpu" else devices}


def choose_nodes(shapes: Mapping[str, PoolShape], nodes: Sequence[Node]) -> dict[str, list[Node]]:
    """A pool's nodes are distinct, and in the order given where their sizes allow. Pools may share a node."""
    for name, shape in shapes.items():
        if _search({name: shape}, nodes) is None:
            raise MissingResources(f"{_needs(name, shape)}, but {_shortfall(shape, nodes)}\n{_listing(shapes, nodes)}")
    chosen = _search(shapes, nodes)
    if chosen is None:
        needs = "".join(f"  {_needs(name, shape)}\n" for name, shape in shapes.items())
        raise MissingResources(f"each pool fits the cluster, but not all together:\n{needs}{_listing(shapes, nodes)}")
    return chosen


def _fits(shape: PoolShape, devices: int, node: Node) -> bool:
    need = resources(shape, devices)
    return node.has(shape.labels) and node.free_cpus >= need["CPU"] - 1e-6 and node.free_gpus >= need["GPU"]


def _search(shapes: Mapping[str, PoolShape], nodes: Sequence[Node]) -> dict[str, list[Node]] | None:
    """Placing the largest parts first gives up the order of the addresses, but needs far fewer tries."""
    return _first_fit(shapes, nodes, largest_first=False) or _first_fit(shapes, nodes, largest_first=True)


def _first_fit(
    shapes: Mapping[str, PoolShape], nodes: Sequence[Node], largest_first: bool
) -> dict[str, list[Node]] | None:
    demands = [(name, slot, devices) for name, shape in shapes.items() for slot, devices in enumerate(shape.nodes)]
    if largest_first:
        demands.sort(key=lambda demand: -demand[2])
    demands.sort(key=lambda demand: (-len(shapes[demand[0]].labels), shapes[demand[0]].device == "cpu"))
    left = list(nodes)
    used: dict[str, set[int]] = {name: set() for name in shapes}
    taken: list[tuple[int, Node]] = []  # for each demand met: its node's index, and that node as it was before
    start = 0
    for _ in range(_MOST_TRIES):
        if len(taken) == len(demands):
            at = {demand[:2]: nodes[index] for demand, (index, _) in zip(demands, taken, strict=True)}
            return {name: [at[name, slot] for slot in range(len(shape.nodes))] for name, shape in shapes.items()}
        name, _, devices = demands[len(taken)]
        unused = (index for index in range(start, len(left)) if index not in used[name])
        index = next((index for index in unused if _fits(shapes[name], devices, left[index])), None)
        if index is not None:
            node, need = left[index], resources(shapes[name], devices)
            taken.append((index, node))
            used[name].add(index)
            free_gpus = node.free_gpus - int(need["GPU"])
            left[index], start = replace(node, free_cpus=node.free_cpus - need["CPU"], free_gpus=free_gpus), 0
        elif taken:
            index, node = taken.pop()
            used[demands[len(taken)][0]].remove(index)
            left[index], start = node, index + 1
        else:
            break
    return None


def _labels(labels: Mapping[str, str]) -> str:
    return ", ".join(f'{key} = "{value}"' for key, value in labels.items())


def _amount(shape: PoolShape, devices: int) -> str:
    return " and ".join(counted(number, kind) for kind, number in reversed(resources(shape, devices).items()) if number)


def _needs(name: str, shape: PoolShape) -> str:
    parts = (
        f"{counted(shape.nodes.count(size), 'node')} with {_amount(shape, size)}" for size in dict.fromkeys(shape.nodes)
    )
    labelled = f", labelled {_labels(shape.labels)}" if shape.labels else ""
    return f"{f'pool `{name}`' if name else 'the pool'} needs {', and '.join(parts)}{labelled}"


def _shortfall(shape: PoolShape, nodes: Sequence[Node]) -> str:
    labelled = sum(node.has(shape.labels) for node in nodes)
    if labelled < len(shape.nodes):
        return f"the cluster has {counted(labelled, 'node')}{' with those labels' if shape.labels else ''}"
    sizes = sorted(shape.nodes, reverse=True)
    able = [sum(_fits(shape, size, node) for node in nodes) for size in sizes]
    worst = next((place for place, count in enumerate(able) if count <= place), 0)
    return f"the cluster has {counted(able[worst], 'node')} with {_amount(shape, sizes[worst])} free"


def _listing(shapes: Mapping[str, PoolShape], nodes: Sequence[Node]) -> str:
    keys = {key for shape in shapes.values() for key in shape.labels}
    lines = ["The cluster's nodes:"]
    for node in nodes[:_MOST_NODES_LISTED]:
        labels = _labels({key: value for key, value in node.labels.items() if key in keys})
        free = f"{node.free_gpus} of {node.gpus} GPUs and {node.free_cpus:g} of {node.cpus:g} CPUs free"
        lines.append(f"  {node.address}: {free}{', ' if labels else ''}{labels}")
    if len(nodes) > _MOST_NODES_LISTED:
        lines.append(f"  and {len(nodes) - _MOST_NODES_LISTED} more")
    return "\n".join(lines)
