"""Devices reserved on a cluster's nodes."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

import ray
from ray.exceptions import GetTimeoutError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distrl.compiler.plan.placement import Pool as PoolShape
from distrl.runtime.errors import RunError
from distrl.runtime.workers import registry
from distrl.runtime.workers.cluster import Cluster, current
from distrl.runtime.workers.failures import WaitTimeout
from distrl.runtime.workers.nodes import MissingResources, Node, choose_nodes, resources

# Ray's figures of what is free lag behind, such as just after another pool has closed.
_SETTLE_SECONDS = 2.0


@dataclass(frozen=True)
class Device:
    pool: "Pool"
    index: int
    bundle: int  # which of the pool's nodes
    gpu: str | None

    @property
    def node(self) -> Node:
        return self.pool.nodes[self.bundle]

    @property
    def strategy(self) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.pool.reservation, self.bundle)


class Devices:
    """Devices in rank order: a pool, a slice of one, or a sum of these."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = tuple(devices)
        if len(set(self.devices)) < len(self.devices):
            raise ValueError("a sum of devices holds the same device twice")

    def __len__(self) -> int:
        return len(self.devices)

    def __getitem__(self, part: slice) -> "Devices":
        if not isinstance(part, slice):
            raise TypeError("devices are chosen by a slice, such as pool[0:4]")
        if any(abs(end or 0) > len(self) for end in (part.start, part.stop)) or not self.devices[part]:
            raise IndexError(f"[{part.start}:{part.stop}] is empty, or reaches beyond the {len(self)} devices")
        return Devices(self.devices[part])

    def __add__(self, other: "Devices") -> "Devices":
        return Devices(self.devices + other.devices)


class Pool(Devices):
    closed: bool

    def __init__(
        self,
        devices_per_node: int | Sequence[int] = 1,
        *,
        nodes: int | None = None,
        device: str = "auto",
        cpus_per_device: float = 1,
        labels: Mapping[str, str] | None = None,
        share: Literal["process", "device"] = "process",
        name: str = "",
        detached: bool = False,
        timeout: float = 60,
    ) -> None:
        if isinstance(devices_per_node, int):
            devices_per_node = [devices_per_node] * (1 if nodes is None else nodes)
        if nodes not in (None, len(devices_per_node)):
            raise ValueError(f"`nodes` is {nodes}, but `devices_per_node` lists {len(devices_per_node)}")
        if min(devices_per_node, default=0) < 1 or cpus_per_device <= 0:
            raise ValueError("a pool needs at least one node, a device on each, and `cpus_per_device` above 0")
        if share not in ("process", "device"):
            raise ValueError(f'`share` is "process" or "device", not {share!r}')
        if detached and not name:
            raise ValueError("a detached pool needs a name, by which to attach to it")
        cluster, labels = current(), dict(labels or {})
        if detached and cluster.embedded:
            raise RunError("an embedded Ray ends with its driver: `connect` to a cluster to make a detached pool")
        if detached and _find_reservation(name):
            raise RunError(f"the cluster already has a detached pool `{name}`: attach to it, or choose another name")
        if device == "auto" and not any(node.gpus and node.has(labels) for node in cluster.nodes()):
            device = "cpu"
        shape = PoolShape(nodes=tuple(devices_per_node), device=device, cpus_per_device=cpus_per_device, labels=labels)
        self._reserve(name, shape, _choose(cluster, {name: shape})[name], timeout, share, detached)

    @classmethod
    def attach(cls, name: str) -> "Pool":
        current()
        reservation, description = _find_reservation(name), registry.read(f"pool/{name}")
        if reservation is None or description is None:
            raise RunError(f"the cluster has no detached pool `{name}`")
        pool = cls.__new__(cls)
        pool._adopt(name, reservation, True, *description)
        return pool

    def close(self) -> None:
        """Closes its groups, ends their processes and frees the devices, of a detached pool too."""
        with ExitStack() as stack:
            stack.callback(self._release)
            for group in list(self.groups):
                stack.callback(group.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self.detached:
            return
        if error:
            self._release()  # at once: calls may be hanging
        else:
            self.close()

    def _release(self) -> None:
        if self.closed or self.cluster.closed:
            return
        self.closed = True
        for processes in list(self.cluster.monitor.watched):
            if any(pool.reservation.id == self.reservation.id for pool in processes.pools):
                processes.close()
        ray.util.remove_placement_group(self.reservation)
        if self.detached:
            registry.remove(f"pool/{self.name}")

    def _reserve(
        self, name: str, shape: PoolShape, nodes: list[Node], timeout: float, share: str, detached: bool
    ) -> None:
        bundles = [{kind: count for kind, count in resources(shape, size).items() if count} for size in shape.nodes]
        reservation = ray.util.placement_group(
            bundles,
            name=f"pool/{name}" if detached else "",
            lifetime="detached" if detached else None,
            bundle_label_selector=[{"ray.io/node-id": node.id} for node in nodes],
        )
        try:
            gpus = _await_devices(reservation, shape, timeout)
            if gpus is None:
                where = ", ".join(node.address for node in nodes)
                raise WaitTimeout(
                    f"pool `{name}` waited {timeout:g} s for its devices on {where}: another job has them"
                )
        except BaseException:
            ray.util.remove_placement_group(reservation)
            raise
        self._adopt(name, reservation, detached, nodes, gpus, share)
        if detached:
            registry.write(f"pool/{name}", (nodes, gpus, share))

    def _adopt(
        self, name: str, reservation: PlacementGroup, detached: bool, nodes: list[Node], gpus: list[Any], share: str
    ) -> None:
        self.name, self.reservation, self.detached, self.nodes, self.share = name, reservation, detached, nodes, share
        self.cluster, self.closed = current(), False
        self.groups: list[Any] = []  # the worker groups on it
        self.shared: dict[object, Any] = {}  # and the processes that they share
        places = [(bundle, gpu) for bundle, ids in enumerate(gpus) for gpu in ids]
        self.devices = tuple(Device(self, index, *place) for index, place in enumerate(places))


def open_pools(shapes: Mapping[str, PoolShape], timeout: float = 60) -> dict[str, Pool]:
    """A plan's pools: all of them, or none."""
    chosen = _choose(current(), shapes)
    pools = {name: Pool.__new__(Pool) for name in shapes}
    with ExitStack() as undo:
        for name, pool in pools.items():
            pool._reserve(name, shapes[name], chosen[name], timeout, "process", False)
            undo.callback(pool.close)
        undo.pop_all()
    return pools


def _choose(cluster: Cluster, shapes: Mapping[str, PoolShape]) -> dict[str, list[Node]]:
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        nodes = cluster.nodes()
        try:
            return choose_nodes(shapes, nodes)
        except MissingResources:
            idle = all((node.free_cpus, node.free_gpus) == (node.cpus, node.gpus) for node in nodes)
            if idle or time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _await_devices(reservation: PlacementGroup, shape: PoolShape, timeout: float) -> list[Any] | None:
    """Each node's GPU ids in order, with None for a CPU device."""
    if not reservation.wait(timeout):
        return None
    if shape.device == "cpu":
        return [[None] * size for size in shape.nodes]
    probe = ray.remote(num_cpus=0)(lambda: [str(gpu) for gpu in ray.get_gpu_ids()])
    asked = [
        probe.options(num_gpus=size, scheduling_strategy=PlacementGroupSchedulingStrategy(reservation, bundle)).remote()
        for bundle, size in enumerate(shape.nodes)
    ]
    with suppress(GetTimeoutError):
        return [sorted(ids, key=lambda gpu: (len(gpu), gpu)) for ids in ray.get(asked, timeout=timeout)]
    return None


def _find_reservation(name: str) -> PlacementGroup | None:
    with suppress(ValueError):
        found: PlacementGroup = ray.util.get_placement_group(f"pool/{name}")
        return found
    return None
