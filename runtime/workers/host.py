"""The Ray actor: one process, which holds a worker of each of its groups and runs their calls in order."""

import asyncio
import gc
import inspect
import os
import pickle
import pkgutil
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from ray.exceptions import ObjectLostError, RayError

from distrl.runtime.collector import collector_paused

with collector_paused():
    import torch

from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import Symbol
from distrl.runtime import progress, redaction
from distrl.runtime.batch import Batch
from distrl.runtime.errors import InputError
from distrl.runtime.heartbeat import BEAT_SECONDS, beats
from distrl.runtime.user_code import load_symbol
from distrl.runtime.workers import compat, registry, shipping
from distrl.runtime.workers.environment import adopt_hub_environment
from distrl.runtime.workers.failures import Failure, ProcessInfo, cause_of, first_cause, kind_of, lost_peer
from distrl.runtime.workers.messages import CallRequest, Reply, ReturnValue
from distrl.runtime.workers.packing import Serialized, unpack
from distrl.runtime.workers.prints import Tap, Voice
from distrl.runtime.workers.rendezvous import host_store, interface_of, reach_store
from distrl.runtime.workers.spans import recording
from distrl.runtime.workers.worker import Worker, build_worker

_read_request: Callable[[bytes], CallRequest] = lru_cache(maxsize=64)(pickle.loads)  # each step repeats them


@dataclass(frozen=True, kw_only=True)
class ProcessConfig:
    """A process's place in its set, and its settings."""

    name: str
    info: ProcessInfo
    local_rank: int
    env: Mapping[str, str] = field(repr=False)
    hub_env: Mapping[str, str] = field(repr=False)
    threads: int | None
    busy_ranks: int
    beat_key: str
    only_node: bool  # the cluster has no other, and never will


class Host:
    """Neither async nor threaded, since Ray keeps the order of calls only in a plain actor."""

    def __init__(self, config: ProcessConfig) -> None:
        self._config = config
        self._info = replace(config.info, pid=os.getpid())
        self._workers: dict[str, Any] = {}
        self._broken: dict[str, Failure] = {}  # groups whose constructor failed
        self._staged: dict[int, Serialized] = {}
        self._loop = asyncio.Runner()
        self._tap: Tap | None = None
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        self._freeze_modules()

    def open_store(self) -> tuple[str, int]:
        self._store = host_store(self._info.host)
        return self._info.host, self._store.port

    def start(self, store_address: tuple[str, int]) -> Reply:
        def work() -> Reply:
            config = self._config
            self._store_address = store_address
            reach_store(*store_address)
            if interface := interface_of(self._info.host):  # else gloo uses whatever the host's name resolves to
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            adopt_hub_environment(config.hub_env)
            os.environ.update(config.env, MASTER_ADDR=store_address[0], MASTER_PORT=str(store_address[1]))
            compat.set_default_group_timeout(progress.PEER_TIMEOUT)
            cores = min(compat.cpu_limit(), len(os.sched_getaffinity(0)))
            torch.set_num_threads(config.threads or max(1, cores // config.busy_ranks))
            if self._info.device != "cpu" and torch.cuda.is_available():
                torch.cuda.set_device(self._info.device)
            return Reply()

        return self._attempt(self._config.name, None, work)

    def ping(self, *_: object) -> Reply:
        """Ray starts it, and so any later call, only when its arguments exist."""
        return Reply()

    def release_memory(self) -> Reply:
        """Gives torch's cached GPU memory back to the device, for another process."""

        def work() -> Reply:
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            return Reply()

        return self._attempt(self._config.name, None, work)

    def install(self, bundles: Mapping[str, shipping.Bundle]) -> Reply:
        def work() -> Reply:
            shipping.install(bundles, compat.session_folder() / "distrl-code")
            return Reply()

        return self._attempt(self._config.name, None, work)

    def create(
        self,
        group: str,
        parallel: Parallel,
        recipe: Serialized,
        secrets: Sequence[str],
        heard: tuple[Voice, str] | None,
    ) -> Reply:
        """`heard` has the worker's voice, and the queue to which the user's prints go."""
        if heard:
            voice, queue = heard
            log = (compat.session_folder() / "logs" / f"site-{os.getpid()}.log").resolve()
            home = f"{log} on {self._info.host}"
            self._tap = self._tap or Tap(self._info.rank, partial(registry.post, queue), home, echo=True)
            self._tap.add(group, voice)

        def work() -> Reply:
            redaction.redact_output(secrets)
            kind, args, kwargs = unpack(recipe)
            self._workers[group] = build_worker(
                self._import(kind),
                args,
                kwargs,
                rank=self._info.rank,
                local_rank=self._config.local_rank,
                parallel=parallel,
                device=torch.device(self._info.device),
                host=self._info.host,
                store_address=self._store_address,
                colocated=self._workers,
            )
            return Reply()

        reply = self._attempt(group, "__init__", work)
        if reply.failure:
            self._broken[group] = reply.failure
        return reply

    def remove(self, group: str) -> Reply:
        def work() -> Reply:
            self._broken.pop(group, None)
            worker = self._workers.pop(group, None)
            if isinstance(worker, Worker):
                self._finish(worker.close())  # type: ignore[func-returns-value]
            del worker
            gc.collect()
            self._freeze_modules()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            return Reply()

        reply = self._attempt(group, "close", work)
        if self._tap:
            self._tap.remove(group)
        return reply

    def stage(self, ticket: int, arguments: Serialized) -> None:
        """Ray keeps an argument until its call ends. Taken ahead, a large one leaves its memory to the result."""
        self._staged[ticket] = Serialized(arguments.pickled, [buffer.copy() for buffer in arguments.buffers])

    def call(self, request: bytes, arguments: Serialized | bytes | int, *earlier: Reply | bytes) -> Reply | bytes:
        """The arguments come packed, as a bare pickle, or as the ticket of staged ones."""
        try:
            return self._call(_read_request(request), arguments, [Reply.opened(reply) for reply in earlier]).sealed()
        finally:
            if isinstance(arguments, int):
                self._staged.pop(arguments, None)

    def _call(self, request: CallRequest, arguments: Serialized | bytes | int, earlier: list[Reply]) -> Reply:
        def opened(supply: Callable[[int], Any]) -> Any:
            if isinstance(arguments, int):
                return unpack(self._staged.pop(arguments), supply, copy=False)
            return unpack(Serialized(arguments, []) if isinstance(arguments, bytes) else arguments, supply)

        if failure := first_cause([self._broken.get(request.group), *(reply.failure for reply in earlier)]):
            return Reply(failure=failure, skipped=True)

        def work() -> Reply:
            if request.group not in self._workers:
                raise InputError("the group has been closed")
            method = getattr(self._workers[request.group], request.method, None)
            if not callable(method):
                raise InputError(f"{type(self._workers[request.group]).__name__} has no method `{request.method}`")
            args, kwargs = request.arguments(self._info.rank, opened, earlier)
            rows = next((len(it) for it in [*args, *kwargs.values()] if isinstance(it, Batch)), None)
            try:
                with recording(request.detail, torch.device(self._info.device)) as recorded:
                    value = self._finish(method(*args, **kwargs))
            except Exception as error:
                if rows == 0:
                    error.add_note("This rank's batch had no rows.")
                raise
            del args, kwargs  # before the result is stored, to lower the peak
            if self._info.rank not in request.mode.answering(request.parallel):
                return Reply(spans=recorded.spans, profile=recorded.profile)
            # Small results go straight back only to a driver that has handed in rows itself.
            result = ReturnValue.of(value, may_inline=bool(request.batch_rows), only_node=self._config.only_node)
            return Reply(result=result, rows=rows, spans=recorded.spans, profile=recorded.profile)

        return self._attempt(request.group, request.method, work)

    def _finish(self, value: Any) -> Any:
        """One loop serves all calls, so that a worker can keep connections and tasks between them."""
        return self._loop.get_loop().run_until_complete(value) if inspect.isawaitable(value) else value

    def _attempt(self, group: str, method: str | None, work: Callable[[], Reply]) -> Reply:
        start = time.time()
        progress.advance()
        try:
            with self._tap.calling(group) if self._tap else nullcontext():
                reply = work()
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()  # else a kernel's time and errors fall to a later call
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            failure = Failure(
                group=group,
                method=method,
                process=self._info,
                kind=kind_of(error),
                cause=redaction.redacted(cause_of(error)),
                exception=type(error).__name__,
                time=time.time(),
                echo=lost_peer(error) or isinstance(error, ObjectLostError),
            )
            reply = Reply(failure=failure)
        progress.advance()
        sys.stdout.flush()  # the process may be killed at any time after this
        return replace(reply, start=start, end=time.time(), pid=self._info.pid)

    def _import(self, kind: Any) -> Any:
        with collector_paused():
            try:
                if isinstance(kind, Symbol):
                    return load_symbol(shipping.local_symbol(kind))
                return pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
            finally:
                self._freeze_modules()

    def _freeze_modules(self) -> None:
        """Spares later collections a walk through all that is imported. A frozen worker would never be freed."""
        if not self._workers:
            gc.freeze()

    def _beat(self) -> None:
        for beat in beats():
            with suppress(RayError):  # the head node may be back for the next beat
                registry.write(self._config.beat_key, beat)
            time.sleep(BEAT_SECONDS)
