"""The main loop: one attempt at a plan, from its last checkpoint to its last step."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from distrl.compiler.plan.calls import Filter, Train
from distrl.compiler.plan.plan import Plan
from distrl.runtime import hub
from distrl.runtime.algorithms.schedule import check_warmups
from distrl.runtime.data.order import Positions
from distrl.runtime.executor.backend import Backend, Future
from distrl.runtime.executor.deployment import Deployment
from distrl.runtime.executor.fingerprints import fingerprints
from distrl.runtime.executor.folder import FALLBACKS, METRICS, SAMPLES, RunFolder
from distrl.runtime.executor.metrics import collect_metrics
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.resume import changes_since, check_data, find_resumable, places_after, with_clock
from distrl.runtime.executor.saving import Saver
from distrl.runtime.executor.step import PendingStep, Stepper
from distrl.runtime.executor.stopping import StopRequest
from distrl.runtime.executor.variables import revealed
from distrl.runtime.health.guard import Guard
from distrl.runtime.rewards.fallbacks import FallbackLog
from distrl.runtime.tracking.trackers import Trackers


@dataclass
class Result:
    step: int  # the last that is done
    last_step: int = 0  # the experiment's
    metrics: dict[str, Any] = field(default_factory=dict)  # of `step`, if it was run now
    step_seconds: list[float] = field(default_factory=list)
    peak_memory_bytes: int = 0
    saved_step: int = 0


class Attempt:
    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        folder: RunFolder,
        observer: Observer,
        stop: StopRequest,
        on_step: Callable[[PendingStep], None] = lambda _: None,
    ) -> None:
        self.backend, self.folder, self.observer, self.stop, self.on_step = backend, folder, observer, stop, on_step
        self.resumed = find_resumable(folder.checkpoints, plan)
        folder.check_owner(plan)
        self.plan = hub.pin(with_clock(plan, self.resumed), self.resumed.plan if self.resumed else folder.last_plan())
        self.deployment = Deployment(revealed(self.plan), backend)
        self.guard = Guard(plan.health, self.deployment, observer) if plan.health else None
        self.saver = Saver(self.plan, self.deployment, folder, observer, fingerprints(plan), self.resumed)
        self.fallback_log = FallbackLog(observer.warn)
        done = self.resumed.step if self.resumed else 0
        self.result = Result(step=done, saved_step=done)

    def run(self) -> Result:
        """After a failure the workers are left as they are, since some may hang: their processes must be ended."""
        experiment = self.plan.experiment
        self._open_data()
        first = self.result.step + 1
        if self.guard and first <= self.result.last_step:
            self.guard.check()
        if first <= self.result.last_step and not self._stopping:
            with Trackers(self.folder.path, experiment.log, experiment.name, first) as self.trackers:
                self._start_roles()
                self._run_steps()
            self.result.peak_memory_bytes = self.deployment.peak_memory()
        self.deployment.close()
        self.stop.patient = False
        if self.guard:
            saved = ", with a checkpoint" if self.result.saved_step == self.result.step else ""
            outcome = f"stopped after step {self.result.step}{saved}" if self.result.step_seconds else "did not start"
            self.guard.raise_if_stopping(outcome)
        return self.result

    @property
    def _stopping(self) -> bool:
        return bool(self.stop.signal or (self.guard and self.guard.reasons_to_stop))

    def _run_steps(self) -> None:
        result = self.result
        # With a lagged sync the next step's sampling needs nothing of this step's training, so it is submitted too.
        depth = 2 if any(isinstance(call, Train) and call.stale_samples for call in self.plan.calls) else 1
        submitted = result.step
        in_flight: deque[tuple[PendingStep, dict[str, Future]]] = deque()
        self.observer.started(result.step + 1, result.last_step)
        self.stop.patient = self.saver.has_state
        while True:
            began = time.monotonic()
            while len(in_flight) < depth and submitted < result.last_step and not self._stopping:
                submitted += 1
                in_flight.append((self._submit(submitted), self.guard.ask(submitted) if self.guard else {}))
                self.saver.submitted(submitted, dict(self.positions.places), submitted == result.last_step)
            if not in_flight:
                break
            step, laps = in_flight.popleft()
            self.backend.wait(step.futures)
            self._record(step, time.monotonic() - began)
            if self.guard:
                self.guard.judge(laps)
            self.saver.finished(step.number, submitted == result.last_step)
        if self._stopping:
            self.saver.stop()
        result.saved_step = self.saver.saved_step

    def _submit(self, number: int) -> PendingStep:
        step = self.stepper.submit(number)
        # Refills use up `passes`, and so bring the end nearer.
        refills = any(isinstance(call, Filter) and call.refill for call in self.plan.calls)
        if refills and (last := self.positions.last_step(number)) != self.result.last_step:
            self.result.last_step = self.stepper.last_step = last
            self.observer.started(self.result.step + 1, last)
        return step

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
        if self.resumed:
            changes = [*changes_since(self.resumed, self.plan), *self.data_changes]
            self.observer.note("\n  changed: ".join([f"resuming after step {self.resumed.step}", *changes]))
        self.observer.status("starting the workers")
        self.deployment.start_roles()
        self.saver.restore()
        if replaced := self.folder.begin(self.plan, self.result.step):
            self.observer.note(f"metrics that are damaged, or of steps that no checkpoint holds, moved to {replaced}")
        self.stepper = Stepper(self.deployment, self.result.last_step, self.positions)

    def _record(self, step: PendingStep, seconds: float) -> None:
        metrics = collect_metrics(step, seconds)
        self.folder.append(SAMPLES, ({"step": step.number} | row for shown in step.samples for row in shown.get()))
        fallbacks = [fallback for future in step.fallbacks for fallback in future.get()]
        self.folder.append(FALLBACKS, self.fallback_log.record(step.number, fallbacks))
        self.folder.append(METRICS, [metrics])
        self.trackers.write(step.number, metrics)
        self.result.step, self.result.metrics = step.number, metrics
        self.result.step_seconds.append(seconds)
        self.observer.stepped(metrics)
        self.on_step(step)
