"""Runs a plan under torchrun, without Ray: `torchrun .. -m distrl.runtime.executor.torchrun PLAN_JSON --out DIR`.

Rank 0 runs the same loop as a Ray driver, and tells the other ranks each call as it makes it.
"""

import argparse
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist

from distrl.compiler.plan.file import PlanFileError, read_plan
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import WorkerRole
from distrl.runtime import progress, redaction
from distrl.runtime.batch import LocalRows, assemble
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.executor.attempt import Attempt
from distrl.runtime.executor.backend import CpuProcess, DispatchMode, Future, WorkerSpec
from distrl.runtime.executor.branching import Branch
from distrl.runtime.executor.bucket import run_folder
from distrl.runtime.executor.history import History
from distrl.runtime.executor.no_gradient import NoGradient
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.print_log import logging_prints, voice_of
from distrl.runtime.executor.stopping import StopRequest
from distrl.runtime.executor.tracing import tracing
from distrl.runtime.executor.variables import revealed
from distrl.runtime.executor.watchdog import watching
from distrl.runtime.launch.network import address_of, route_to
from distrl.runtime.workers.prints import Tap
from distrl.runtime.workers.rendezvous import StoreQueue, interface_of, reach_store
from distrl.runtime.workers.spans import recording
from distrl.runtime.workers.trace import Detail, Timing
from distrl.runtime.workers.worker import build_worker


@dataclass(frozen=True)
class _Done:
    """A future whose call has already run."""

    value: Any = None
    timings: list[Timing] = field(default_factory=list)

    def get(self) -> Any:
        return self.value

    def lazy(self) -> LocalRows:
        return LocalRows(self.value)

    def rows(self) -> int:
        return len(self.value)


class _Rank:
    """This process's workers."""

    def __init__(self, plan: Plan) -> None:
        on_gpus = any(pool.device != "cpu" for pool in plan.pools.values())
        self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
        if on_gpus:
            torch.cuda.set_device(self.device)
        _choose_interface()
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=progress.PEER_TIMEOUT)
        self.messages = dist.new_group(backend="gloo", timeout=progress.PEER_TIMEOUT)
        self.plan, self.workers = plan, dict[str, Any]()
        self.detail: Detail | None = None  # on rank 0, what calls are to record
        self.prints = StoreQueue(*_store_address(), f"distrl/prints/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}")
        self._tap = Tap(dist.get_rank(), self.prints.post, f"torchrun's output on {socket.gethostname()}", echo=False)
        redaction.redact_output(())
        self.signal = 0  # one that this rank got, for rank 0 to act on
        self._passed_on = False

    def command(self, *message: Any) -> list[Any]:
        """On rank 0 it sends the message; on the others it takes one. Rank 0 gets every rank's answer."""
        box = [message]
        dist.broadcast_object_list(box, 0, self.messages)
        if not box[0]:
            return []
        method, *args = box[0]
        answers: list[Any] = [(None, 0)] * dist.get_world_size()
        value = getattr(self, method)(*args)
        dist.gather_object((value, self.signal), answers if message else None, 0, self.messages)
        if not self._passed_on and any(number for _, number in answers):
            self._passed_on = True
            signal.raise_signal(signal.SIGTERM)  # the run must save, though another node alone was told to stop
        return [value for value, _ in answers]

    def build(self, name: str, parallel: Parallel, spec: WorkerSpec) -> None:
        """Errors need no confining, since every rank is on the one pool, and rank 0 is the driver."""
        progress.advance()
        self._tap.add(name, voice_of(self.plan, name, spec))
        with self._tap.calling(name):
            self.workers[name] = self._built(parallel, spec)

    def call(
        self, name: str, method: str, args: Sequence[Any], label: str, detail: Detail | None
    ) -> tuple[Any, Timing]:
        progress.advance()
        start = time.time()
        with self._tap.calling(name), recording(detail, self.device) as recorded:
            value = getattr(self.workers[name], method)(*args)
        place = dist.get_rank(), socket.gethostname(), os.getpid()
        return value, Timing(name, label, *place, start, time.time(), recorded.spans, recorded.profile)

    def close(self) -> None:
        for worker in reversed(self.workers.values()):
            worker.close()
        self._tap.close()

    def _built(self, parallel: Parallel, spec: WorkerSpec) -> Any:
        assert isinstance(spec.worker, str)
        return build_worker(
            resolve_name(spec.worker),
            (),
            spec.kwargs,
            rank=dist.get_rank(),
            local_rank=int(os.environ["LOCAL_RANK"]),
            parallel=parallel,
            device=self.device,
            host=socket.gethostname(),
            store_address=_store_address(),
            colocated=self.workers,
        )


@dataclass(frozen=True)
class _Group:
    rank: _Rank
    name: str
    gives_profiles: bool = False
    ready: _Done = field(default_factory=_Done)

    def call(
        self,
        method: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        dispatch: DispatchMode,
        label: str | None = None,
    ) -> _Done:
        detail = self.rank.detail and (self.rank.detail if self.gives_profiles else "spans")
        message = (self.name, method, [_resolved(argument) for argument in args], label or method, detail)
        answers = [self.rank.call(*message)] if dispatch == "rank_zero" else self.rank.command("call", *message)
        values, timings = map(list, zip(*answers, strict=True))
        return _Done(
            values[0] if dispatch == "rank_zero" else assemble(values) if dispatch == "placed" else values, timings
        )

    def close(self) -> None:
        """The processes end with the run."""


@dataclass(frozen=True)
class _Backend:
    rank: _Rank

    def on_devices(self, name: str, processes: str, parallel: Parallel, spec: WorkerSpec) -> _Group:
        self.rank.command("build", name, parallel, spec)
        return _Group(self.rank, name, gives_profiles=not spec.confinement)

    def on_cpu(self, name: str, process: CpuProcess, spec: WorkerSpec) -> _Group:
        self.rank.build(name, Parallel(), spec)
        return _Group(self.rank, name)

    def store_address(self, processes: str) -> tuple[str, int]:
        return _store_address()

    def trace(self, detail: Detail | None) -> None:
        self.rank.detail = detail

    def wait(self, futures: Sequence[Future[object]]) -> None:
        """A call is done when it returns."""


class _Printer(Observer):
    def __init__(self, plan: Plan) -> None:
        self._no_gradient = NoGradient(plan)

    def note(self, text: str) -> None:
        # Past the tap, since a signal's note can come in the middle of a user's function.
        print(f"{redaction.redacted(text)}\n", end="", file=sys.__stdout__, flush=True)

    warn = note

    def stepped(self, metrics: dict[str, Any]) -> None:
        self.note(json.dumps(metrics))
        for warning in self._no_gradient.warnings(metrics):
            self.note(warning)


def _store_address() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _choose_interface() -> None:
    """gloo would take the address of the host's name, which is often a loopback one."""
    host, port = _store_address()
    store, key = reach_store(host, port), f"distrl/master/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    # On the first node MASTER_ADDR may be such a name too, so all go by the address that the last node finds for it.
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        store.set(key, address_of(host))
    if interface := interface_of(route_to(store.get(key).decode())):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _resolved(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_resolved(item) for item in argument]
    return argument.value if isinstance(argument, _Done) else argument


def run(
    plan: Plan, out: Path | str, branch: Branch | None = None, trace: bool = False, profiled_step: int | None = None
) -> int:
    if len(plan.process_sets) != 1 or any(isinstance(role, WorkerRole) for role in plan.roles.values()):
        raise InputError("torchrun runs only a plan with one set of processes and no `worker` role; use `distrl run`")
    (processes,) = revealed(plan).process_sets.values()
    if int(os.environ.get("WORLD_SIZE", 0)) != processes.size:
        raise InputError(f"the plan has {processes.size} ranks, but torchrun started {os.environ.get('WORLD_SIZE', 0)}")
    os.environ.update(processes.env)
    rank = _Rank(plan)
    with watching(plan.experiment.timeout):
        status = _follow(rank) if dist.get_rank() else _lead(rank, out, branch, trace, profiled_step)
        rank.close()
    dist.destroy_process_group()
    return status


def _lead(rank: _Rank, out: Path | str, branch: Branch | None, trace: bool, profiled_step: int | None) -> int:
    plan, printer = rank.plan, _Printer(rank.plan)
    folder = run_folder(str(out), printer.warn)
    if branch:
        branch.require_apart(folder.path)
    with StopRequest(printer) as stop, folder:
        origin = branch.start(folder, plan, printer) if branch else None
        with (
            tracing(folder, printer, trace, profiled_step) as tracer,
            logging_prints(folder.logs, rank.prints.collect, printer),
        ):
            result = Attempt(plan, _Backend(rank), folder, printer, stop, History(folder, plan), tracer, origin).run()
    rank.command()
    return 128 + stop.signal if stop.signal and result.step < result.last_step else 0


def _follow(rank: _Rank) -> int:
    # Rank 0 needs the others in order to save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: setattr(rank, "signal", number))
    while rank.command():
        pass
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--out", required=True)
    parser.add_argument("--from", dest="origin", metavar="RUN", help="branch from this run's folder")
    parser.add_argument("--at", type=int, metavar="STEP", help="the step to branch from; the newest by default")
    parser.add_argument("--trace", action="store_true", help="write a Perfetto timeline to DIR/trace.json")
    parser.add_argument("--profile", type=int, metavar="STEP", help="trace, and add torch's profile of this step")
    arguments = parser.parse_args()
    if arguments.at is not None and arguments.origin is None:
        parser.error("--at needs --from")
    if arguments.profile is not None and arguments.profile < 1:
        parser.error("--profile needs a step, and they count from 1")
    branch = Branch.at(arguments.origin, arguments.at) if arguments.origin else None
    try:
        sys.exit(run(read_plan(arguments.plan), arguments.out, branch, arguments.trace, arguments.profile))
    except (RunError, PlanFileError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
