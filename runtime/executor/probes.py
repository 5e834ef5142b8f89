"""A probe on each of a plan's devices. Those that share cores or adapters take turns."""

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.plan import Plan
from distrl.runtime.executor.backend import Backend, Group, WorkerSpec
from distrl.runtime.health.links import Pair, in_turns
from distrl.runtime.health.report import AllReduce, Rank
from distrl.runtime.health.verdict import typical

_PROBE = WorkerSpec("distrl.runtime.health.probe:Probe")
_SAMPLES = 6


class Probes:
    def __init__(self, plan: Plan, backend: Backend) -> None:
        self._backend = backend
        self._groups: dict[str, Group] = {}
        self._places: dict[Any, tuple[str, int]] = {}  # by device, and then by Rank too: its set, and its rank there
        for name, processes in plan.process_sets.items():
            devices = [(part.pool, number) for part in processes.devices for number in range(part.start, part.stop)]
            if new := {device: (name, rank) for rank, device in enumerate(devices) if device not in self._places}:
                self._places |= new
                self._groups[name] = backend.on_devices("health check", name, Parallel(dp=len(devices)), _PROBE)
        cores = {name: max(1, int(pool.cpus_per_device)) for name, pool in plan.pools.items()}
        described = self.ask("describe", {device: (*device, cores[device[0]]) for device in self._places})
        self._places = {rank: self._places[device] for device, rank in described.items()}
        self.ranks: list[Rank] = sorted(self._places)
        self.all_reduces: dict[Pair[Rank], AllReduce] = {}  # the latest of each pair

    def ask(self, method: str, orders: Mapping[Any, tuple[Any, ...]]) -> dict[Any, Any]:
        """Has these ranks work at once, each with its own arguments."""
        by_set: dict[str, dict[int, tuple[Any, ...]]] = defaultdict(dict)
        for who, arguments in orders.items():
            name, rank = self._places[who]
            by_set[name][rank] = arguments
        calls = {
            name: self._groups[name].call("serve", (method, it), dispatch="broadcast") for name, it in by_set.items()
        }
        self._backend.wait(list(calls.values()))
        answers = {name: call.get() for name, call in calls.items()}
        return {who: answers[self._places[who][0]][self._places[who][1]] for who in orders}

    def ask_in_turns(self, method: str, ranks: Sequence[Rank], *arguments: Any) -> dict[Rank, Any]:
        turns = in_turns(ranks, lambda rank: [] if rank.on_gpu else [rank.machine])
        return {rank: it for turn in turns for rank, it in self.ask(method, dict.fromkeys(turn, arguments)).items()}

    def time_compute(self, ranks: Sequence[Rank]) -> dict[str, dict[Rank, list[float]]]:
        """By kernel. Every rank has a sample before any has the next, so a passing load falls on them all."""
        timings: dict[str, dict[Rank, list[float]]] = defaultdict(lambda: defaultdict(list))
        for sample in range(_SAMPLES):
            for rank, kernels in self.ask_in_turns("compute", ranks, sample).items():
                for kernel, seconds in kernels.items():
                    timings[kernel][rank].append(seconds)
        return timings

    def time_pairs(self, pairs: Sequence[Pair[Rank]]) -> dict[Pair[Rank], list[float]]:
        """Seconds for a large all-reduce."""
        timings = {}
        store = self._backend.store_address(next(iter(self._groups)))
        for turn in in_turns(pairs, lambda pair: [rank.machine for rank in pair]):
            keys = {pair: uuid.uuid4().hex for pair in turn}
            orders = {rank: (store, keys[pair], side) for pair in turn for side, rank in enumerate(pair)}
            answers = self.ask("all_reduce", orders)
            for pair in turn:
                small, timings[pair], size = answers[pair[0]]
                self.all_reduces[pair] = AllReduce(small, size / typical(timings[pair]))
        return timings

    def close(self) -> None:
        for group in self._groups.values():
            group.close()
