"""Pools against the machines that exist, node by node."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from distrl.compiler.context import Context
from distrl.compiler.estimate.describe import gib
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.marks import size_marks
from distrl.compiler.placement.packing import can_pack
from distrl.compiler.plan.wording import counted
from distrl.compiler.words import listed
from distrl.dsl.diagnostic import Check, Diagnostic, Label
from distrl.dsl.schema.blocks import Cluster
from distrl.dsl.wording import listing

TOO_FEW_DEVICES = Check(
    "too-few-devices",
    "error",
    """The pools do not pack onto the cluster's nodes, so the run would wait for ever.

    Each node of a pool needs a machine of its own with that many free devices; different pools may share a machine,
    unless they ask for different values of one label.
    Beside pools of GPUs, a `cpu` pool takes cores alone.""",
    example="""
      cluster { devices_per_node = [4, 2] }
    - pool main { nodes = 2, devices_per_node = 3, device = h100 }
    + pool main { devices_per_node = [4, 2], device = h100 }""",
    context=SUPERVISED,
)
TOO_FEW_CPUS = Check(
    "too-few-cpus",
    "error",
    "The cores that the pools reserve with their devices are more than a node has.",
    example="""
      cluster { devices_per_node = 8, cpus_per_node = 96 }
    - pool main { devices_per_node = 8, device = h100, cpus_per_device = 16 }
    + pool main { devices_per_node = 8, device = h100, cpus_per_device = 12 }""",
    context=SUPERVISED,
)
HOST_MEMORY = Check(
    "host-memory",
    "error",
    "What is parked or offloaded, and a `cpu` pool's `memory` or all that it holds, is more than a node's host memory.",
    example="""
      cluster { devices_per_node = 8, memory_per_node = 64GiB }
      pool main { devices_per_node = 8, device = h100 }
      model tiny { source = "HuggingFaceTB/SmolLM2-1.7B" }
      role actor: policy {
        model = tiny, pool = main, offload = [optimizer], optimizer { lr = 1e-5 }
    +   distributed_optimizer = true
      }""",
    context=SUPERVISED,
)


class _Node(NamedTuple):
    devices: int
    cpus: float
    memory: float


def check_cluster(context: Context, used: Collection[str], host_bytes: Mapping[str, int]) -> None:
    """`host_bytes` is what each pool's fullest node needs, where that is known."""
    spec, cluster = context.spec, context.spec.cluster
    if cluster is None:
        return
    counted_pools = [name for name in context.pools if name in used or context.is_own(name)]
    needs = {
        name: _needs(context, name, host_bytes.get(name, 0)) for name in counted_pools if name not in spec.doubtful
    }
    sizes = cluster.node_sizes
    if not _cluster_marks(context, "devices_per_node"):
        # Any number of devices fits a node, and any number of nodes unless it is given.
        nodes = [node for each in needs.values() for node in each]
        sizes = (sum(node.devices for node in nodes) or 1,) * (cluster.nodes or len(nodes) or 1)
    machines = [_Node(size, cluster.cpus_per_node or 0, cluster.memory_per_node or 0) for size in sizes]

    def fits(pools: list[str], resources: list[int], apart: Collection[str] = ()) -> bool:
        def amounts(nodes: list[_Node]) -> list[tuple[float, ...]]:
            return [tuple(node[index] for index in resources) for node in nodes]

        groups = [needs[pool] for pool in pools if pool not in apart]
        groups += [[node for pool in apart for node in needs[pool]]] if apart else []
        return can_pack(amounts(machines), list(map(amounts, groups)))

    # Each resource is tried together with those before it that fit, so a shortage is blamed on the right one.
    fitting: list[int] = []
    for resource, report in enumerate((_devices, _cpus, _memory)):
        if not machines[0][resource]:
            continue
        tried = [*fitting, resource]
        if fits(list(needs), tried):
            fitting = tried
            continue
        alone = [[pool] for pool in needs if not fits([pool], tried)]
        for pools in alone or [list(needs)]:
            too_large = any(node[resource] > machines[0][resource] for pool in pools for node in needs[pool])
            if resource == 0 or too_large or fitting:
                context.report(report(context, cluster, {pool: needs[pool] for pool in pools}))
    for label, apart in _kept_apart(context, needs) if 0 in fitting else ():
        if not fits(list(needs), fitting, apart):
            context.report(_labels(context, label, apart))


def _kept_apart(context: Context, needs: Mapping[str, list[_Node]]) -> Iterator[tuple[str, list[str]]]:
    """A node has one value of a label. For each label, the largest pool that asks for each value."""
    asked: dict[str, dict[str, str]] = {}
    for name in sorted(needs, key=lambda name: (len(needs[name]), max(needs[name]))):
        for label, value in context.pools[name].labels.items():
            asked.setdefault(label, {})[value] = name
    return ((label, list(pools.values())) for label, pools in asked.items() if len(pools) > 1)


def _labels(context: Context, label: str, pools: list[str]) -> Diagnostic:
    return TOO_FEW_DEVICES(
        f"pools {listing(pools)} ask for different values of the label `{label}`, "
        "and the cluster has too few nodes to keep them apart",
        *(context.spec.mark(f"{pool}.labels.{label}") for pool in pools),
        _cluster_marks(context, "nodes", "devices_per_node"),
        notes=[f"`{pool}` is {_nodes(context.pools[pool].nodes)}" for pool in pools],
        help="list the nodes of every site in `cluster`",
    )


def _needs(context: Context, name: str, host_bytes: int) -> list[_Node]:
    pool, largest = context.pools[name], max(context.pools[name].nodes)
    cores_alone = pool.device == "cpu" and not pool.assumed and any(p.device != "cpu" for p in context.pools.values())
    if pool.device == "cpu" and not pool.assumed:
        host_bytes = max(host_bytes, (context.spec.pools[name].memory or 0) * largest)
    return [
        _Node(0 if cores_alone else size, round(size * pool.cpus_per_device, 6), host_bytes * size // largest)
        for size in pool.nodes
    ]


def _nodes(sizes: tuple[int, ...]) -> str:
    kinds = (f"{counted(count, 'node')} x {counted(size, 'device')}" for size, count in Counter(sizes).items())
    return f"{listed(kinds)} ({sum(sizes):,} in all)"


def _pools(needs: Mapping[str, list[_Node]]) -> str:
    return f"pool {listing(needs)} needs" if len(needs) == 1 else f"pools {listing(needs)} together need"


def _marks(context: Context, *keys: str) -> list[Label]:
    return [mark for key in keys if context.spec.written(key) for mark in context.spec.mark(key)]


def _cluster_marks(context: Context, *keys: str) -> list[Label]:
    return _marks(context, *(f"{context.spec.unnamed('cluster')}.{key}" for key in keys))


def _devices(context: Context, cluster: Cluster, needs: Mapping[str, list[_Node]]) -> Diagnostic:
    sizes = cluster.node_sizes
    total = sum(node.devices for nodes in needs.values() for node in nodes)
    if len(needs) == 1 and (count := len(next(iter(needs.values())))) > len(sizes):
        shortage = f"{counted(count, 'node')}, and the cluster has {len(sizes):,}"
    elif total > sum(sizes):
        shortage = f"{counted(total, 'device')}, and the cluster has {sum(sizes):,}"
    else:
        shortage = "nodes with more free devices than the cluster can give each"
    return TOO_FEW_DEVICES(
        f"{_pools(needs)} {shortage}",
        *(size_marks(context, pool) for pool in needs),
        _cluster_marks(context, "nodes", "devices_per_node"),
        notes=[
            *(f"`{pool}` is {_nodes(context.pools[pool].nodes)}" for pool in needs),
            *([f"the cluster is {_nodes(sizes)}"] if _cluster_marks(context, "devices_per_node") else []),
        ],
        help="shrink a pool, or colocate roles on one"
        if len(needs) > 1
        else "shape the pool like the nodes, with a list for uneven ones"
        if total <= sum(sizes)
        else "shrink the pool",
    )


def _cpus(context: Context, cluster: Cluster, needs: Mapping[str, list[_Node]]) -> Diagnostic:
    pools, cores = {name: context.pools[name] for name in needs}, cluster.cpus_per_node or 0
    most = cores / max(size for pool in pools.values() for size in pool.nodes)
    return TOO_FEW_CPUS(
        f"{_pools(needs)} more CPUs on a node than the {cores:,} that it has",
        *(context.spec.mark(f"{name}.cpus_per_device") + size_marks(context, name) for name in pools),
        _cluster_marks(context, "cpus_per_node"),
        notes=[
            f"`{name}`: {counted(max(pool.nodes), 'device')} x {pool.cpus_per_device:g} (`cpus_per_device`) = "
            f"{counted(max(needs[name]).cpus, 'CPU')}"
            for name, pool in pools.items()
        ],
        help=f"set `cpus_per_device` to at most {int(most * 100) / 100:g}"
        if len(pools) == 1
        else "lower `cpus_per_device`",
    )


def _memory(context: Context, cluster: Cluster, needs: Mapping[str, list[_Node]]) -> Diagnostic:
    roles = [key for key, devices in context.devices.items() if any(part.pool in needs for part in devices)]
    return HOST_MEMORY(
        f"{_pools(needs)} more host memory on a node than its {gib(cluster.memory_per_node or 0)}",
        _cluster_marks(context, "memory_per_node"),
        _marks(context, *(f"{role}.{key}" for role in roles for key in ("offload", "park"))),
        _marks(context, *(f"{name}.memory" for name in needs if context.pools[name].device == "cpu")),
        notes=[
            f"`{name}` keeps {gib(max(node.memory for node in nodes))} on the host of its fullest node"
            for name, nodes in needs.items()
        ],
        help="shard the optimizer with `distributed_optimizer = true`, offload and park less, or use more nodes",
    )
