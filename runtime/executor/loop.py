"""The main loop: one attempt at a plan, from its last checkpoint to its last step."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from distrl.compiler.plan.calls import Draw, Train
from distrl.compiler.plan.plan import Plan
from distrl.runtime.data.order import Positions
from distrl.runtime.executor.backend import Backend, Future
from distrl.runtime.executor.checkpoints import Checkpoint
from distrl.runtime.executor.deployment import Deployment
from distrl.runtime.executor.fingerprints import fingerprints
from distrl.runtime.executor.folder import METRICS, SAMPLES, RunFolder
from distrl.runtime.executor.metrics import collect_metrics
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.resume import changes_since, draws_under, find_resumable
from distrl.runtime.executor.step import PendingStep, Stepper
from distrl.runtime.executor.stopping import StopRequest
from distrl.runtime.executor.variables import revealed
from distrl.runtime.health.guard import Guard
from distrl.runtime.tracking.trackers import Trackers


@dataclass
class Result:
    step: int  # the last that is done
    last_step: int = 0  # the experiment's
    metrics: dict[str, Any] = field(default_factory=dict)  # of `step`, if it was run now
    step_seconds: list[float] = field(default_factory=list)
    peak_memory_bytes: int = 0
    saved_step: int = 0


@dataclass(frozen=True)
class _Saving:
    checkpoint: Checkpoint
    futures: list[Future]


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
        self.plan, self.backend, self.folder = plan, backend, folder
        self.observer, self.stop, self.on_step = observer, stop, on_step
        self.deployment = Deployment(revealed(plan), backend)
        self.guard = Guard(plan.health, self.deployment, observer) if plan.health else None
        self.resumed = find_resumable(folder.checkpoints, plan)
        folder.check_owner(plan)
        self.fingerprints = fingerprints(plan)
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
        in_flight: deque[tuple[PendingStep, dict[str, Future], _Saving | None]] = deque()
        self.observer.started(result.step + 1, result.last_step)
        self.stop.patient = bool(self.deployment.stored_roles)
        began = time.monotonic()
        while True:
            while len(in_flight) < depth and submitted < result.last_step and not self._stopping:
                submitted += 1
                step = self.stepper.submit(submitted)
                laps = self.guard.ask(submitted) if self.guard else {}
                in_flight.append((step, laps, self._start_saving(submitted) if self._is_due(submitted) else None))
            if not in_flight:
                break
            step, laps, saving = in_flight.popleft()
            self.backend.wait(step.futures)
            self._record(step, time.monotonic() - began)
            if self.guard:
                self.guard.judge(laps)
            if saving:
                self._publish(saving)
            began = time.monotonic()
        if self._stopping and result.saved_step < result.step and self.deployment.stored_roles:
            self._publish(self._start_saving(result.step))

    def _open_data(self) -> None:
        self.observer.status("reading the data")
        reports = self.deployment.open_data()
        self.data_rows = {name: report.rows for name, report in reports.items()}
        for name, report in reports.items():
            for note in report.notes:
                self.observer.note(note)
            if self.resumed and (before := self.resumed.data_rows.get(name, report.rows)) != report.rows:
                self.observer.warn(f"`{name}` had {before} rows and now has {report.rows}, so its order is new")
        batches_per_pass = {name: report.batches_per_pass for name, report in reports.items()}
        self.result.last_step = count_steps(self.plan, batches_per_pass)

    def _start_roles(self) -> None:
        if self.resumed:
            changes = "".join(f"\n  changed: {change}" for change in changes_since(self.resumed, self.plan))
            self.observer.note(f"resuming after step {self.resumed.step}{changes}")
        self.observer.status("starting the workers")
        self.deployment.start_roles()
        saves = self.plan.experiment.checkpoint
        if saves.final or saves.every:
            self.deployment.check_shared_disk(self.folder.lock_file)
        self.deployment.restore(self.resumed.path if self.resumed else None)
        if replaced := self.folder.begin(self.plan, self.result.step):
            self.observer.note(f"metrics of steps that no checkpoint holds moved to {replaced}")
        draws = draws_under(self.resumed, self.plan) if self.resumed else {}
        self.stepper = Stepper(self.deployment, self.result.last_step, Positions(draws))

    def _record(self, step: PendingStep, seconds: float) -> None:
        metrics = collect_metrics(step, seconds)
        self.folder.append(SAMPLES, ({"step": step.number} | row for shown in step.samples for row in shown.get()))
        self.folder.append(METRICS, [metrics])
        self.trackers.write(step.number, metrics)
        self.result.step, self.result.metrics = step.number, metrics
        self.result.step_seconds.append(seconds)
        self.observer.stepped(metrics)
        self.on_step(step)

    def _is_due(self, step: int) -> bool:
        saves = self.plan.experiment.checkpoint
        due = saves.final if step == self.result.last_step else saves.every is not None and step % saves.every == 0
        return due and bool(self.deployment.stored_roles)

    def _start_saving(self, step: int) -> _Saving:
        path, draws = self.folder.checkpoints.begin(step), dict(self.stepper.draws)
        checkpoint = Checkpoint(
            path=path, plan=self.plan, step=step, draws=draws, data_rows=self.data_rows, fingerprints=self.fingerprints
        )
        return _Saving(checkpoint, self.deployment.save(path, step))

    def _publish(self, saving: _Saving) -> None:
        self.observer.status(f"saving step {saving.checkpoint.step}")
        self.backend.wait(saving.futures)
        self.folder.checkpoints.publish(saving.checkpoint)
        self.result.saved_step = saving.checkpoint.step
        self.observer.status("")


def count_steps(plan: Plan, batches_per_pass: dict[str, int]) -> int:
    experiment = plan.experiment
    if experiment.steps is not None:
        return experiment.steps
    assert experiment.passes is not None
    (draw,) = (call for call in plan.calls if isinstance(call, Draw) and call.data == experiment.training_data)
    wanted = math.ceil(experiment.passes * batches_per_pass[draw.data])
    if not draw.guards:
        return wanted
    # Beyond its guards' numbers the draw repeats with their period, so a longer gap means that it never comes again.
    longest_gap = math.prod(int(abs(guard.value)) + 2 for guard in draw.guards)
    step = last_draw = 0
    while wanted and step - last_draw < longest_gap:
        step += 1
        if draw.runs_at(step):
            wanted, last_draw = wanted - 1, step
    return last_draw
