"""A set of processes: one for each device, together a torch world."""

import operator
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrl.compiler.plan.placement import ProcessSet
from distrl.runtime.errors import RunError
from distrl.runtime.heartbeat import BEAT_SECONDS, Beat
from distrl.runtime.workers import compat, registry
from distrl.runtime.workers.allocator import allocator_environment
from distrl.runtime.workers.calls import DEFAULT_TIMEOUT, Call, Monitor
from distrl.runtime.workers.cluster import current
from distrl.runtime.workers.environment import hub_environment, without_secrets
from distrl.runtime.workers.failures import Failure, ProcessInfo
from distrl.runtime.workers.host import Host, ProcessConfig
from distrl.runtime.workers.nodes import Node
from distrl.runtime.workers.pool import Devices, Pool
from distrl.runtime.workers.shipping import Bundle

_Actor: Any = ray.remote(num_cpus=0, enable_task_events=False)(Host)  # type: ignore[call-overload]
_END_SECONDS = 10
_ANSWER_SECONDS = 20


@dataclass(frozen=True)
class _Place:
    node: Node
    strategy: object
    gpu: str | None = None


class Processes:
    """Starting does not block. After a fault, close the set and make another.

    Each process gets `threads` for torch, else an equal share of its node's cores among `busy_ranks`,
    which by default are this set's ranks on that node.
    """

    def __init__(
        self,
        devices: Devices,
        env: Mapping[str, str] | None = None,
        *,
        threads: int | None = None,
        busy_ranks: int | None = None,
        name: str = "",
        detached: bool = False,
    ) -> None:
        pools = list(dict.fromkeys(device.pool for device in devices.devices))
        if any(pool.closed or pool.cluster.closed for pool in pools):
            raise RunError("processes cannot start in a closed pool")
        if len({device.gpu is None for device in devices.devices}) > 1:
            raise ValueError("one set of processes cannot have both CPU and GPU devices")
        places = [_Place(device.node, device.strategy, device.gpu) for device in devices.devices]
        self._launch(places, pools, dict(env or {}), threads, busy_ranks, name, detached)

    @classmethod
    def from_plan(cls, planned: ProcessSet, pools: Mapping[str, Pool], **options: Any) -> "Processes":
        devices = reduce(operator.add, (pools[part.pool][part.start : part.stop] for part in planned.devices))
        # Megatron overlaps tp's collectives with its products only when kernels start in the order they were queued.
        ordered = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if devices.devices[0].gpu else {}
        return cls(devices, ordered | planned.env, **options)

    @classmethod
    def on_cpus(
        cls,
        count: int,
        near: Devices | None = None,
        env: Mapping[str, str] | None = None,
        *,
        threads: int = 1,
        name: str = "",
    ) -> "Processes":
        """Processes that take no device: on the nodes of `near` in turn, else on the driver's node."""
        if count < 1:
            raise ValueError(f"a set needs at least one process, not {count}")
        if near is None:
            nodes = [node for node in current().nodes() if node.id == ray.get_runtime_context().get_node_id()]
        else:
            nodes = list({device.node.id: device.node for device in near.devices}.values())
        turns = (nodes[rank % len(nodes)] for rank in range(count))
        places = [_Place(node, NodeAffinitySchedulingStrategy(node.id, soft=False)) for node in turns]
        processes = cls.__new__(cls)
        processes._launch(places, [], dict(env or {}), threads, None, name, False)
        return processes

    @classmethod
    def attach(cls, key: str, known: Sequence[ProcessInfo], pools: Sequence[str]) -> "Processes":
        """To a detached set. Raises ValueError or RunError if it has ended."""
        if found := next((it for it in current().monitor.watched if isinstance(it, cls) and it.key == key), None):
            return found
        processes = cls.__new__(cls)
        hosts = [ray.get_actor(f"{key}/{info.rank}") for info in known]
        processes._adopt(hosts, list(known), [Pool.attach(name) for name in pools], key, "", True)
        processes._started = processes.ask_all("ping")
        return processes

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def monitor(self) -> Monitor:
        return self.cluster.monitor

    @property
    def title(self) -> str:
        return "+".join(self.groups) or self.name or "processes"

    @property
    def closed(self) -> bool:
        return self not in self.cluster.monitor.watched

    @property
    def alive(self) -> bool:
        return not self.closed and self.death is None and self.dead_rank() is None

    def info(self, timeout: float = DEFAULT_TIMEOUT) -> list[ProcessInfo]:
        """Waits until all have started."""
        self.cluster.monitor.finish(self._started, timeout)
        return list(self.known)

    def store_address(self, timeout: float = DEFAULT_TIMEOUT) -> tuple[str, int]:
        self.info(timeout)
        address: tuple[str, int] = ray.get(self._store_address)
        return address

    def beats(self) -> dict[int, Beat]:
        """Each started rank's latest heartbeat."""
        return {rank: beat for rank in range(self.size) if (beat := registry.read(self._beat_key(rank)))}

    def silent(self, seconds: float = 4 * BEAT_SECONDS) -> list[ProcessInfo]:
        """The started processes that give no heartbeat in the next `seconds`. Returns as soon as all have."""
        deadline = time.monotonic() + seconds
        last = self.beats()
        while last and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            last = {rank: beat for rank, beat in last.items() if registry.read(self._beat_key(rank)) == beat}
        return [self.known[rank] for rank in last]

    def runs(self, rank: int) -> bool:
        """Whether the rank's node answers, and says that the process is not stopped."""
        info = self.known[rank]
        there = NodeAffinitySchedulingStrategy(info.node, soft=False)
        # A lambda travels whole, so the new process imports nothing of ours.
        ask: Any = ray.remote(lambda pid: psutil.Process(pid).status())
        try:
            answer = ask.options(num_cpus=0, scheduling_strategy=there, max_retries=0).remote(info.pid)
            return ray.get(answer, timeout=_ANSWER_SECONDS) not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        except RayError:
            return False

    def current_calls(self) -> dict[int, Call]:
        return self.cluster.monitor.current_calls(self)

    def follow(self, call: Call) -> None:
        """Later calls to these processes begin after that one has ended."""
        self.ask_all("ping", *call.references.values())

    def close(self) -> None:
        """Kills the processes, whatever they are doing."""
        if self.closed:
            return
        self.cluster.monitor.collect()
        self.cluster.monitor.forget(self)
        for host in self.hosts:
            ray.kill(host)
        # Their successors need the memory.
        deadline = time.monotonic() + _END_SECONDS
        while not all(map(compat.is_dead, self.hosts)) and time.monotonic() < deadline:
            time.sleep(0.01)
        registry.remove(f"beat/{self.key}/", prefix=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask_all(self, action: str, *arguments: object, group: str | None = None, method: str | None = None) -> Call:
        references = {rank: getattr(host, action).remote(*arguments) for rank, host in enumerate(self.hosts)}
        return self.cluster.monitor.follow(Call(self, group or self.title, method, references))

    def install(self, bundles: Mapping[str, Bundle]) -> None:
        self.ask_all("install", bundles)

    def note_pid(self, rank: int, pid: int | None) -> None:
        if pid and self.known[rank].pid is None:
            self.known[rank] = replace(self.known[rank], pid=pid)

    def dead_rank(self) -> int | None:
        return next((rank for rank, host in enumerate(self.hosts) if compat.is_dead(host)), None)

    def _beat_key(self, rank: int) -> str:
        return f"beat/{self.key}/{rank}"

    def _launch(
        self,
        places: list[_Place],
        pools: list[Pool],
        env: dict[str, str],
        threads: int | None,
        busy_ranks: int | None,
        name: str,
        detached: bool,
    ) -> None:
        self.key = uuid.uuid4().hex
        if threads is None and env.get("OMP_NUM_THREADS", "").isdecimal():
            threads = int(env["OMP_NUM_THREADS"])
        embedded, gpu = current().embedded, places[0].gpu is not None
        # The user's variables are also set at the start, since libraries read some as they load. Given any, a worker
        # imports Ray twice, so an embedded Ray has those for CPUs already.
        start_env = ({} if embedded and not gpu else allocator_environment(gpu=gpu)) | without_secrets(env)
        hub_env = {} if embedded else hub_environment()
        runtime_env = {"env_vars": start_env} if start_env else None
        by_node: dict[str, list[_Place]] = {}
        for place in places:
            by_node.setdefault(place.node.id, []).append(place)
        seen: Counter[str] = Counter()
        hosts, known = [], []
        for rank, place in enumerate(places):
            local_rank, neighbours = seen[place.node.id], by_node[place.node.id]
            seen[place.node.id] += 1
            torchrun = {
                "RANK": rank,
                "WORLD_SIZE": len(places),
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": len(neighbours),
                "GROUP_RANK": list(by_node).index(place.node.id),
                "GROUP_WORLD_SIZE": len(by_node),
                "TORCHELASTIC_USE_AGENT_STORE": True,
                # As under torchrun, a process sees its neighbours' GPUs too, which NCCL needs for direct copies.
                "CUDA_VISIBLE_DEVICES": ",".join(it.gpu for it in neighbours if it.gpu),
            }
            device = f"cuda:{local_rank}" if place.gpu else "cpu"
            known.append(ProcessInfo(rank, place.node.address, None, device, place.node.id))
            config = ProcessConfig(
                name=name or "processes",
                info=known[rank],
                local_rank=local_rank,
                env=env | {key: str(value) for key, value in torchrun.items()},
                hub_env=hub_env,
                threads=threads,
                busy_ranks=max(busy_ranks or 0, len(neighbours)),
                beat_key=self._beat_key(rank),
                only_node=embedded,
            )
            lasting = {"name": f"{self.key}/{rank}", "lifetime": "detached"} if detached else {}
            actor = _Actor.options(scheduling_strategy=place.strategy, runtime_env=runtime_env, **lasting)
            hosts.append(actor.remote(config))
        self._adopt(hosts, known, pools, self.key, name, detached)
        self._store_address = hosts[0].open_store.remote()
        self._started = self.ask_all("start", self._store_address)

    def _adopt(
        self, hosts: list[Any], known: list[ProcessInfo], pools: list[Pool], key: str, name: str, detached: bool
    ) -> None:
        self.hosts, self.known, self.pools = hosts, known, pools
        self.key, self.name, self.detached = key, name, detached
        self.groups: list[str] = []
        self.death: Failure | None = None  # the first one
        self.cluster = current()
        self.cluster.monitor.watched.append(self)
        if self.cluster.bundles:
            self.install(self.cluster.bundles)
