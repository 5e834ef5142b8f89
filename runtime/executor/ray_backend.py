"""Holds a plan's processes on Ray, and keeps them warm for the next plan that has the same ones."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from distrl.compiler.plan.placement import Parallel, Speeds
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import Deviceless
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.executor import backend
from distrl.runtime.executor.backend import CpuProcess, WorkerSpec
from distrl.runtime.executor.faults import TimeLimitError
from distrl.runtime.executor.hangs import HangDetector
from distrl.runtime.executor.print_log import voice_of
from distrl.runtime.executor.turns import Turns, partners
from distrl.runtime.executor.variables import revealed
from distrl.runtime.remote import storage_environment
from distrl.runtime.workers.calls import Call
from distrl.runtime.workers.cluster import current
from distrl.runtime.workers.failures import WaitTimeout, WorkerError
from distrl.runtime.workers.future import Future, wait
from distrl.runtime.workers.group import WorkerGroup
from distrl.runtime.workers.nodes import MissingResources
from distrl.runtime.workers.pool import Pool, open_pools
from distrl.runtime.workers.processes import Processes
from distrl.runtime.workers.trace import Detail

_SITE_WORKER = "distrl.runtime.roles.site:SiteWorker"
# A short `timeout` is meant for steps, and starting a worker takes longer than most.
_START_SECONDS = 600.0
_POLL_SECONDS = 1.0
_NOTICE_SECONDS = 0.3
_RAY_ENDED = (
    "Ray's own processes were ended; the same command resumes from any earlier checkpoint. "
    "To stop a run with a checkpoint, signal the `distrl` process alone"
)


class _GroupOnDevices:
    def __init__(
        self, group: WorkerGroup, take_turn: Callable[[str], None], detail: Callable[[], Detail | None]
    ) -> None:
        self._group, self._take_turn, self._detail = group, take_turn, detail
        self.ready = group.ready

    def close(self) -> None:
        self._group.close()

    def call(self, method: str, *args: Any, **options: Any) -> Future:
        self._take_turn(method)
        return self._group.call(method, *args, detail=self._detail(), **options)


class RayBackend:
    plan: Plan

    def __init__(self) -> None:
        self.pools: dict[str, Pool] = {}
        self.sets: dict[str, Processes] = {}
        self.cpus: dict[CpuProcess, Processes] = {}
        self._starting: list[Future] = []
        self._hangs = HangDetector(self._partners)
        self._lost_nodes: set[str] = set()
        self._detail: Detail | None = None

    def prepare(self, plan: Plan, deadline: float) -> None:
        """Ends the processes that this plan cannot use, places its pools, and starts the processes that it lacks."""
        _check_homes(plan)
        plan = revealed(plan)
        if self.pools and _placed_pools(plan) != _placed_pools(self.plan):
            self._close_pools()
        warm, self.sets = self.sets, {}
        for old, processes in warm.items():
            # A set is named after its roles, which may differ from plan to plan.
            alike = (name for name in plan.process_sets if _recipe(plan, name) == _recipe(self.plan, old))
            # vLLM changes its process for good.
            spent = any(role.on_vllm and role.processes == old for role in self.plan.model_roles.values())
            if not spent and (new := next((name for name in alike if name not in self.sets), None)):
                self.sets[new], processes.name = processes, new
            else:
                processes.close()
        self.plan, self.deadline = plan, deadline
        self.pools = self.pools or open_pools(plan.pools)
        for name, busy in _busy_ranks(plan).items():
            if name not in self.sets:
                self.sets[name] = Processes.from_plan(plan.process_sets[name], self.pools, name=name, busy_ranks=busy)
        self._turns = Turns(plan, self.sets)

    def prepare_again(self, waiting: Callable[[str], None]) -> None:
        """After a fault. A lost node's replacement has the experiment's `timeout` to join."""
        give_up, told = min(self.deadline, time.monotonic() + self.plan.experiment.timeout), False
        # Ray takes a while to miss a node, and until then would place the pools on it again.
        patience = time.monotonic() + _START_SECONDS
        while self._lost_nodes & {node.id for node in current().nodes()} and time.monotonic() < patience:
            time.sleep(_POLL_SECONDS)
        self._lost_nodes.clear()
        while True:
            try:
                return self.prepare(self.plan, self.deadline)
            except (MissingResources, WaitTimeout) as error:
                if time.monotonic() > give_up:
                    raise
                if not told:
                    waiting(f"waiting up to {give_up - time.monotonic():.0f} s for devices: {error}")
                told = True
                time.sleep(_POLL_SECONDS)

    def on_devices(self, name: str, processes: str, parallel: Parallel, spec: WorkerSpec) -> _GroupOnDevices:
        def take_turn(method: str) -> None:
            if name in self.plan.roles or name in self.plan.parts:  # the health check's probes work together
                self._turns.take(processes, partners(self.plan, name, method))

        def detail() -> Detail | None:
            return self._detail and ("spans" if spec.confinement else self._detail)  # a profile would leave the site

        take_turn("__init__")
        return _GroupOnDevices(self._start(name, self.sets[processes], parallel, spec), take_turn, detail)

    def on_cpu(self, name: str, process: CpuProcess, spec: WorkerSpec) -> WorkerGroup:
        if process not in self.cpus:
            near = self.pools[process.near] if process.near else None
            reads_buckets = process.job == "data" and not near and not current().embedded
            env = storage_environment() if reads_buckets else None
            self.cpus[process] = Processes.on_cpus(1, near=near, env=env, name=process.job)
        return self._start(name, self.cpus[process], Parallel(), spec)

    def store_address(self, processes: str) -> tuple[str, int]:
        return self.sets[processes].store_address(self.plan.experiment.timeout)

    def trace(self, detail: Detail | None) -> None:
        self._detail = detail

    def wait(self, futures: Sequence[backend.Future[object]]) -> None:
        pending, began = cast(list[Future], list(futures)), time.monotonic()
        while pending:
            if done := {id(future) for future in wait(pending, _POLL_SECONDS)}:
                pending = [future for future in pending if id(future) not in done]
            elif current().has_ended():
                raise RunError(_RAY_ENDED)
            else:
                self._check_alive(time.monotonic() - began)
            if time.monotonic() > self.deadline:
                raise TimeLimitError("the run passed its time limit")

    def first_cause(self, error: Exception) -> Exception:
        """A death shows in many ways, such as a result that cannot be read, and a lost node shows as a death."""
        if current().has_ended(within=_NOTICE_SECONDS):
            return RunError(_RAY_ENDED)
        if not isinstance(error, WorkerError) and not all(processes.alive for processes in self._processes):
            try:
                current().monitor.any_done([], 0)
            except WorkerError as death:
                error = death
        if isinstance(error, WorkerError) and error.kind == "died" and not current().embedded:
            nodes = current().answering_nodes(error.host)
            if not any(nodes.values()):
                self._lost_nodes |= nodes.keys()
                return WorkerError(replace(error.args[0], cause="its node was lost"))
        return error

    def close(self) -> None:
        self._starting.clear()
        if self._processes and self._processes[0].cluster.has_ended():
            return
        self._close_pools()
        while self.cpus:
            self.cpus.popitem()[1].close()

    def _close_pools(self) -> None:
        for process in [it for it in self.cpus if it.near]:
            self.cpus.pop(process).close()
        for held in (self.sets, self.pools):
            while held:
                held.popitem()[1].close()

    @property
    def _processes(self) -> list[Processes]:
        return [*self.sets.values(), *self.cpus.values()]

    def _start(self, name: str, processes: Processes, parallel: Parallel, spec: WorkerSpec) -> WorkerGroup:
        voice = voice_of(self.plan, name, spec)
        if spec.confinement:
            spec = WorkerSpec(_SITE_WORKER, {"worker": spec.worker, "kwargs": spec.kwargs, **vars(spec.confinement)})
        group = WorkerGroup(processes, spec.worker, kwargs=spec.kwargs, parallel=parallel, name=name, voice=voice)
        self._starting.append(group.ready)
        return group

    def _is_starting(self) -> bool:
        self._starting = [it for it in self._starting if not it.call.done and not it.call.processes.closed]
        return bool(self._starting)

    def _check_alive(self, waited: float) -> None:
        timeout, starting = self.plan.experiment.timeout, self._is_starting()
        self._hangs.look(self._processes, waited, max(timeout, _START_SECONDS) if starting else timeout, starting)

    def _partners(self, call: Call) -> list[Processes]:
        return [self.sets[name] for name in partners(self.plan, call.group, call.method)]


def _check_homes(plan: Plan) -> None:
    for name, data in plan.data.items():
        if data.stays_on and not plan.pools[data.stays_on].labels and (nodes := len(current().nodes())) > 1:
            raise InputError(
                f"`{name}` stays on `{data.stays_on}`, but that pool has no `labels`, so it could be placed on any of "
                f"the cluster's {nodes} nodes. Give it the labels of the nodes that may hold the data"
            )


def _placed_pools(plan: Plan) -> object:
    return {name: replace(pool, memory_bytes=None, speeds=Speeds()) for name, pool in plan.pools.items()}


def _recipe(plan: Plan, processes: str) -> object:
    return plan.process_sets[processes], _busy_ranks(plan)[processes]


def _busy_ranks(plan: Plan) -> dict[str, int | None]:
    """For each set, how many ranks may compute on a node beside it and so share its cores; None is its own alone."""
    placed = [role for role in plan.roles.values() if not isinstance(role, Deviceless)]
    # Without a lag, everything else waits while a generator works.
    together = {role.processes for role in placed if plan.steps_overlap or role.kind != "generator"}
    together |= {part.processes for part in plan.parts.values() if part.on_edge}
    if len(together) < 2:
        return dict.fromkeys(plan.process_sets)
    sets = [plan.process_sets[name] for name in together]
    fullest = sum(min(it.size, max(max(plan.pools[part.pool].nodes) for part in it.devices)) for it in sets)
    return {name: fullest if name in together else None for name in plan.process_sets}
