"""A worker on each process of a set, called as one."""

import inspect
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Self

import ray
from ray import cloudpickle

from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import Symbol
from distrl.runtime.batch import Batch, LocalRows
from distrl.runtime.errors import RunError
from distrl.runtime.redaction import known
from distrl.runtime.workers import registry
from distrl.runtime.workers.calls import Call
from distrl.runtime.workers.cluster import current
from distrl.runtime.workers.dispatch import MODE_ATTRIBUTE, Broadcast, Dispatch, find_mode
from distrl.runtime.workers.future import Future
from distrl.runtime.workers.messages import Awaited, CallRequest, ResultReader, fetched, map_arguments
from distrl.runtime.workers.packing import INLINE_BYTES, Serialized, pack, unpack
from distrl.runtime.workers.pool import Devices
from distrl.runtime.workers.prints import Voice
from distrl.runtime.workers.processes import Processes
from distrl.runtime.workers.trace import Detail

_CLOSE_SECONDS = 60
_STAGED_BYTES = 16 * 2**20


class WorkerGroup:
    """Neither making a group nor calling it blocks. Calls to the groups of one set run in the order they were made."""

    name: str
    parallel: Parallel
    processes: Processes
    ready: Future  # of the workers' constructors
    _closed: bool

    def __init__(
        self,
        where: Devices | Processes,
        worker: type | Symbol | str,  # a Symbol or "package.module:Class" is imported by the workers alone
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        parallel: Parallel | None = None,
        name: str | None = None,
        methods: Mapping[str, str | Dispatch] | None = None,
        detached: bool = False,
        voice: Voice | None = None,  # with it, the user's prints go to `Cluster.collect_prints`
    ) -> None:
        size = where.size if isinstance(where, Processes) else len(where)
        parallel = parallel or Parallel(dp=size)
        if parallel.world != size:
            sizes = f"dp {parallel.dp} * tp {parallel.tp} * pp {parallel.pp} * cp {parallel.cp}"
            raise ValueError(f"the layout has {sizes} = {parallel.world} ranks, but there are {size} devices")
        modes = _declared_modes(worker) | {method: find_mode(mode) for method, mode in (methods or {}).items()}
        if detached:
            _check_detachable(where, name)
        if isinstance(worker, Symbol):
            current().ship([worker.file])
        recipe = ray.put(pack((worker, args, kwargs or {})))
        processes = where if isinstance(where, Processes) else _processes_on(where, detached)
        if processes.closed:
            raise RunError("a group cannot start in closed processes")
        if name in processes.groups:
            raise ValueError(f"these processes already hold a group named `{name}`")
        name = name or _free_name(worker)
        heard = voice and (voice, processes.cluster.prints_key)
        created = processes.ask_all("create", name, parallel, recipe, known(), heard, group=name, method="__init__")
        self._adopt(processes, name, parallel, modes, detached, created)
        if not isinstance(where, Processes):
            self._owns_processes = processes not in processes.pools[0].shared.values()
            for pool in processes.pools:
                pool.groups.append(self)
        if detached:
            self.ready.wait()  # the driver may leave at once, and its unsent calls with it
            where_it_is = (processes.key, processes.known, [pool.name for pool in processes.pools])
            registry.write(f"group/{name}", (where_it_is, parallel, pack(modes)))

    @classmethod
    def attach(cls, name: str) -> "WorkerGroup":
        if (processes := _detached_processes(name)) is None:
            raise RunError(f"the cluster has no detached group `{name}`")
        _, parallel, modes = registry.read(f"group/{name}")
        group = cls.__new__(cls)
        group._adopt(processes, name, parallel, unpack(modes), True, processes.ask_all("ping", group=name))
        return group

    def __getattr__(self, method: str) -> Callable[..., Future]:
        if method not in self.__dict__.get("_modes", ()):
            raise AttributeError(self._no_mode(method) if "_modes" in self.__dict__ else method)
        return lambda *args, **kwargs: self.call(method, args, kwargs)

    def call(
        self,
        method: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        dispatch: str | Dispatch | None = None,
        after: Iterable[Future] = (),
        label: str | None = None,
        detail: Detail | None = None,
    ) -> Future:
        """The call starts once the futures among its arguments, and those in `after`, have succeeded."""
        if self._closed or self.processes.closed:
            raise RunError(f"`{self.name}.{method}` cannot be called: the group is closed")
        if dispatch is None and method not in self._modes:
            raise ValueError(self._no_mode(method))
        mode = self._modes[method] if dispatch is None else find_mode(dispatch)
        ranks, kwargs = list(mode.ranks(self.parallel)), kwargs or {}
        answering = tuple(map(ranks.index, mode.answering(self.parallel)))
        # All shares are made before any is sent, so that a bad argument leaves no rank alone in a collective.
        inputs: list[Future] = []
        peers = {rank: mode.peers(rank, self.parallel) for rank in ranks}
        examples = {peer: rank for rank, peer in peers.items()}
        shares = {it: self._share(mode, rank, (args, kwargs), inputs) for it, rank in examples.items()}

        earlier: list[Any] = []
        spans: dict[Call, slice] = {}
        for call in dict.fromkeys(future.call for future in [*inputs, *after]):
            spans[call] = slice(len(earlier), len(earlier) + len(call.references))
            earlier += call.references.values()
        request = CallRequest(
            group=self.name,
            method=method,
            mode=mode,
            parallel=self.parallel,
            inputs=[(future.reader, spans[future.call]) for future in inputs],
            batch_rows=tuple(len(it) for it in [*args, *kwargs.values()] if isinstance(it, Batch)),
            detail=detail,
        )
        references = self._send(cloudpickle.dumps(request), peers, shares, earlier)
        call = self.processes.cluster.monitor.follow(Call(self.processes, self.name, method, references))
        return Future(call, ResultReader(call=str(call), mode=mode, answering=answering), label or method)

    def close(self) -> None:
        """Lets its calls finish, then closes and frees the workers. Processes that it shares or was given stay."""
        if self._closed:
            return
        self._closed = True
        processes, monitor = self.processes, self.processes.cluster.monitor
        for pool in processes.pools:
            with suppress(ValueError):
                pool.groups.remove(self)
        if self._detached and not processes.cluster.closed:
            registry.remove(f"group/{self.name}")
        try:
            if processes.alive:
                removed = processes.ask_all("remove", self.name, group=self.name, method="close")
                if not monitor.stuck(processes):
                    monitor.finish(removed, _CLOSE_SECONDS)
        finally:
            processes.groups.remove(self.name)
            monitor.forget(processes, self.name)
            if self._owns_processes:
                processes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._detached:
            self.close()

    def _adopt(
        self,
        processes: Processes,
        name: str,
        parallel: Parallel,
        modes: dict[str, Dispatch],
        detached: bool,
        call: Call,
    ) -> None:
        self.processes, self.name, self.parallel = processes, name, parallel
        self.ready = Future(call, ResultReader(call=str(call), mode=Broadcast(), answering=()), "start")
        self._modes, self._detached = modes, detached
        self._closed = self._owns_processes = False
        processes.groups.append(name)

    def _share(self, mode: Dispatch, rank: int, arguments: Any, inputs: list[Future]) -> Serialized:
        def number(future: Future) -> int:
            if future not in inputs:
                future.check_readable()
                inputs.append(future)
            return inputs.index(future)

        def share(argument: Any) -> Any:
            if isinstance(argument, Future):
                return argument if argument.reader.lazy else Awaited(number(argument))
            return fetched(
                mode.share(LocalRows(argument) if isinstance(argument, Batch) else argument, rank, self.parallel)
            )

        return pack(map_arguments(arguments, share), number)

    def _send(
        self, request: bytes, peers: dict[int, int], shares: dict[int, Serialized], earlier: list[Any]
    ) -> dict[int, Any]:
        references, stored = {}, {}
        last_readers = {peer: rank for rank, peer in peers.items()}
        for rank, peer in peers.items():
            host, share = self.processes.hosts[rank], shares[peer]
            arguments: object = share.pickled  # Ray passes bytes on much faster than objects
            if share.size > INLINE_BYTES:
                if peer not in stored:  # in turn, so that the first ranks work while the others' rows are stored
                    stored[peer] = ray.put(share)
                arguments = stored.pop(peer) if rank == last_readers[peer] else stored[peer]
            if share.size > _STAGED_BYTES:
                host.stage.remote(ticket := secrets.randbits(63), arguments)
                arguments = ticket
            references[rank] = host.call.remote(request, arguments, *earlier)
        return references

    def _no_mode(self, method: str) -> str:
        known = ", ".join(self._modes) or "none"
        return f"`{self.name}` has no method `{method}` with a dispatch mode (see `@dispatch`); it has: {known}"


def _declared_modes(worker: type | Symbol | str) -> dict[str, Dispatch]:
    if isinstance(worker, Symbol | str):
        return {}
    if not isinstance(worker, type):
        raise TypeError(f"a group needs a worker's class, not a {type(worker).__name__} object")
    modes = {
        name: mode for name, member in inspect.getmembers(worker) if (mode := getattr(member, MODE_ATTRIBUTE, None))
    }
    if hidden := modes.keys() & {*dir(WorkerGroup), *WorkerGroup.__annotations__}:
        raise ValueError(f"{worker.__name__}.{min(hidden)} needs another name: a group has its own `{min(hidden)}`")
    return modes


def _processes_on(where: Devices, detached: bool) -> Processes:
    pool, key = where.devices[0].pool, (where.devices, detached)
    if any(device.pool.share == "device" for device in where.devices):
        return Processes(where, detached=detached)
    if key in pool.shared and not pool.shared[key].alive:
        pool.shared.pop(key).close()
    if key not in pool.shared:
        pool.shared[key] = Processes(where, detached=detached)
    shared: Processes = pool.shared[key]
    return shared


def _free_name(worker: type | Symbol | str) -> str:
    base = worker.__name__ if isinstance(worker, type) else worker.name if isinstance(worker, Symbol) else worker
    taken = {name for processes in current().monitor.watched for name in processes.groups}
    return next(name for number in count(1) if (name := base if number == 1 else f"{base} {number}") not in taken)


def _check_detachable(where: Devices | Processes, name: str | None) -> None:
    pools = where.pools if isinstance(where, Processes) else [device.pool for device in where.devices]
    if not name or not all(pool.detached for pool in pools) or (isinstance(where, Processes) and not where.detached):
        raise ValueError("a detached group needs a name, and a pool that is detached too")
    if _detached_processes(name):
        raise RunError(f"the cluster already has a detached group `{name}`: attach to it, or choose another name")


def _detached_processes(name: str) -> Processes | None:
    current()
    if description := registry.read(f"group/{name}"):
        with suppress(ValueError, RunError):  # its pool has been closed
            return Processes.attach(*description[0])
    return None
