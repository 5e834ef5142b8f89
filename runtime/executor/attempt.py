"""One attempt at a plan, from its last checkpoint to its last step."""

from contextlib import nullcontext

from distrl.compiler.plan.changes import changes_between
from distrl.compiler.plan.plan import Plan
from distrl.runtime import hub
from distrl.runtime.algorithms.schedule import check_warmups
from distrl.runtime.checkpoint.manifest import Checkpoint
from distrl.runtime.checkpoint.resume import (
    all_fingerprints,
    changes_since,
    check_data,
    find_resumable,
    places_after,
    with_clock,
)
from distrl.runtime.data.order import Positions
from distrl.runtime.errors import InputError
from distrl.runtime.executor.backend import Backend
from distrl.runtime.executor.branching import origin_of, reading_origin, refuse_unfinished
from distrl.runtime.executor.deployment import Deployment
from distrl.runtime.executor.earlier_runs import with_copies
from distrl.runtime.executor.folder import RunFolder
from distrl.runtime.executor.history import History
from distrl.runtime.executor.loop import train
from distrl.runtime.executor.monitor import HealthMonitor
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.pending import PendingStep
from distrl.runtime.executor.recorder import Recorder, RunResult
from distrl.runtime.executor.saving import Saver
from distrl.runtime.executor.stopping import StopRequest
from distrl.runtime.executor.tracing import TracedStepper, Tracer
from distrl.runtime.executor.variables import revealed
from distrl.runtime.tracking.trackers import Trackers


class Attempt:
    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        folder: RunFolder,
        observer: Observer,
        stop: StopRequest,
        history: History,
        tracer: Tracer | None = None,
        origin: Checkpoint | None = None,
    ) -> None:
        """`origin` is another run's checkpoint, from which a branch goes on until it has one of its own."""
        self.folder, self.observer, self.stop, self.history, self.tracer = folder, observer, stop, history, tracer
        own = find_resumable(folder.checkpoints, plan)
        self.resumed, self.borrowed = own or origin, None if own else origin
        if not self.resumed:
            refuse_unfinished(folder)
        folder.check_owner(plan)
        plan = with_copies(with_clock(plan, self.resumed), self.resumed, folder.path, observer)
        self.plan = hub.pin(plan, self.resumed.plan if self.resumed else folder.last_plan())
        self.deployment = Deployment(revealed(self.plan), backend)
        self.health = HealthMonitor(self.deployment, observer)
        self.saver = Saver(self.plan, self.deployment, folder, observer, all_fingerprints(plan), self.resumed)
        done = self.resumed.step if self.resumed else 0
        self.result = RunResult(step=done, saved_step=0 if self.borrowed else done)

    def run(self) -> RunResult:
        """After a failure the workers are left as they are, since some may hang: their processes must be ended."""
        result = self.result
        self._open_data()
        if self.borrowed and result.step >= result.last_step:
            raise InputError(f"a branch from step {result.step} would have no step to run. Raise `steps`")
        if result.step < result.last_step or self.plan.experiment.steps == 0:
            if self.tracer:
                self.tracer.check_steps(result.step + 1, result.last_step)
            self.health.check_devices()
            if not self._is_stopping():
                self._train()
        self.deployment.close()
        self.stop.patient = False
        saved = ", with a checkpoint" if result.saved_step == result.step else ""
        outcome = f"stopped after step {result.step}{saved}" if result.step_seconds else "did not start"
        self.health.raise_if_stopping(outcome)
        return result

    def _is_stopping(self) -> bool:
        return bool(self.stop.signal or self.health.reasons_to_stop)

    def _train(self) -> None:
        result, experiment = self.result, self.plan.experiment
        evaluates_first = not result.step and any(call.evaluates for call in self.plan.calls)
        with Trackers(self.folder.path, experiment.log, experiment.name, result.step + 1 - evaluates_first) as trackers:
            self._start_roles()
            self.observer.started(result.step + 1, result.last_step)
            self.stop.patient = self.saver.has_state
            steps = TracedStepper(self.deployment, result.step, result.last_step, self.positions)
            steps.tracer = self.tracer
            log = Recorder(result, self.folder, trackers, self.observer, self._trace)
            train(steps, log, self.health, self.saver, self._is_stopping)
        result.saved_step, result.peak_memory_bytes = self.saver.saved_step, self.deployment.peak_memory()

    def _trace(self, step: PendingStep) -> None:
        if self.tracer:
            self.tracer.add(step)

    def _open_data(self) -> None:
        self.observer.status("reading the data")
        reports = self.deployment.cpu_workers.start()
        for note in (note for report in reports.values() for note in report.notes):
            self.observer.note(note)
        self.data_changes = check_data(self.resumed, self.plan, reports) if self.resumed else []
        self.positions = Positions(self.plan, places_after(self.resumed, self.plan, reports))
        self.result.last_step = self.positions.last_step(self.result.step)
        if not self.resumed:  # refills may have shortened a run since
            check_warmups(self.plan, self.result.last_step)

    def _start_roles(self) -> None:
        changes = self._changes()
        if self.resumed:
            self.observer.note("\n  changed: ".join([f"resuming after step {self.resumed.step}", *changes]))
        self.observer.status("starting the workers")
        self.deployment.start_roles()
        for lack in self.deployment.missing_kernels():
            self.observer.warn(lack)
        with reading_origin(self.borrowed.path) if self.borrowed else nullcontext():
            self.saver.restore(self.positions.places)
        if replaced := self.folder.begin(self.plan, self.result.step):
            self.observer.note(f"metrics that are damaged, or of steps that no checkpoint holds, moved to {replaced}")
        origin = origin_of(self.folder)
        is_first = origin is not None and origin["step"] == self.result.step
        self.history.record(self.plan, self.result.step, changes, origin if is_first else None)
        if self.borrowed:
            self.saver.save_restored(self.result.step, dict(self.positions.places))

    def _changes(self) -> list[str]:
        """Since the checkpoint, or without one, since the start before."""
        if self.resumed:
            return [*changes_since(self.resumed, self.plan), *self.data_changes]
        before = self.folder.last_plan()
        return changes_between(before, self.plan) if before else []
