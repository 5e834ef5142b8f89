"""When a run is saved: at the steps that the spec names, by the clock, and when it is asked to stop."""

from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from distrl.compiler.plan.plan import Plan
from distrl.runtime.checkpoint.manifest import Checkpoint
from distrl.runtime.data.order import Place
from distrl.runtime.executor.backend import Future
from distrl.runtime.executor.deployment import Deployment
from distrl.runtime.executor.folder import RunFolder
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.pending import PendingStep
from distrl.runtime.executor.ranking import Ranking
from distrl.runtime.executor.states import States

DEFAULT_SECONDS = 600.0
# Without a duration in the spec, a run trains for at least this many times as long as it saves.
_WORK_PER_SAVE = 10


@dataclass
class _Saving:
    checkpoint: Checkpoint
    futures: list[Future[object]]
    seconds: float = 0.0  # that the run has waited for it


class Saver:
    """A save is submitted right behind its step, so that no later step's call comes between, and published later."""

    def __init__(
        self,
        plan: Plan,
        deployment: Deployment,
        folder: RunFolder,
        observer: Observer,
        fingerprints: dict[str, str],
        resumed: Checkpoint | None,
    ) -> None:
        self._plan, self._deployment, self._folder, self._observer = plan, deployment, folder, observer
        self._fingerprints, self._resumed, self._wanted = fingerprints, resumed, plan.experiment.checkpoint
        self._states = States(deployment, folder.checkpoints)
        self._pending: dict[int, _Saving] = {}
        self._interval = self._wanted.seconds or DEFAULT_SECONDS
        self.saved_step = resumed.step if resumed else 0
        self._latest: PendingStep | None = None  # that was submitted
        self._saved_at = monotonic()
        self._ranking = Ranking(plan, observer)

    @property
    def has_state(self) -> bool:
        return bool(self._deployment.stored_roles or self._states.matter)

    def restore(self, places: dict[str, Place]) -> None:
        """Refuses a run that could not be saved, and gives every role its state for the first step."""
        if self._resumed:
            self._ranking.resume(self._resumed, self._folder.checkpoints.published(), places, self._fingerprints)
        self._states.find()
        self._deployment.place_edges(self._folder.path, check=self._wanted.any)
        if self._wanted.any:
            self._deployment.check_shared_disk(self._folder.lock_file)
            self._states.check_disks(self._folder.lock_file)
        if self._resumed:
            self._states.load(self._resumed, self._observer)
        self._deployment.restore(self._resumed.path if self._resumed else None, self.saved_step)
        self._saved_at = monotonic()

    def start_if_due(self, step: PendingStep) -> None:
        """Right after the step is submitted."""
        self._latest, every = step, self._wanted.every
        if self._wanted.final if step.is_last else every and step.number % every == 0:
            self._start(step)

    def wait_until_written(self, step: PendingStep) -> bool:
        """False if this step is not being saved."""
        if saving := self._pending.get(step.number):
            began = monotonic()
            self._deployment.backend.wait(saving.futures)
            saving.seconds += monotonic() - began
        return saving is not None

    def rank(self, step: PendingStep) -> None:
        """After its evaluation."""
        merit, is_best = self._ranking.enter(step)
        if saving := self._pending.get(step.number):  # the evaluation may have changed a reward's state
            saving.futures += self._states.save(saving.checkpoint.path, step.number, self._kept(step.number))
        elif is_best:
            self._start(step, interim=True)
        if saving := self._pending.get(step.number):
            saving.checkpoint = replace(saving.checkpoint, merit=merit)

    def publish_unevaluated(self, step: PendingStep) -> None:
        path = self._folder.checkpoints.publish(self._pending.pop(step.number).checkpoint)
        self.saved_step = step.number
        self._observer.note(f"step {step.number} is saved without its evaluation, which `distrl eval SPEC {path}` runs")

    def finish(self, step: PendingStep) -> None:
        """Once the step is done: publishes its save, and starts one if the clock says so."""
        is_due = self._wanted.any and not self._pending and monotonic() - self._saved_at >= self._interval
        if is_due and self._latest and not self._latest.is_last:
            self._start(self._latest, interim=self._wanted.every is not None)
        self._publish(step.number)

    def save_latest(self) -> None:
        """Once every step that was submitted is done."""
        if self._latest and self._latest.number > self.saved_step:
            self._start(self._latest)
            self._publish(self._latest.number)

    def save_restored(self, step: int, places: dict[str, Place]) -> None:
        """Before the first step of a branch, so that it no longer needs the run that it has loaded from."""
        self._start(PendingStep(step, places=places))
        self._publish(step)

    def _start(self, after: PendingStep, interim: bool = False) -> None:
        if not self.has_state:
            return
        step, data = after.number, after.places
        path = self._folder.checkpoints.begin(step)
        kept = self._kept(step)
        futures = self._deployment.save(path, step, kept) + self._states.save(path, step, kept)
        held: dict[str, Any] = {"data": data, "fingerprints": self._fingerprints, "states": self._states.record(step)}
        self._pending[step] = _Saving(
            Checkpoint(path=path, plan=self._plan, step=step, interim=interim, merit=self._ranking.unevaluated, **held),
            futures,
        )

    def _kept(self, step: int) -> list[str]:
        """On a disk that the driver cannot see, the parts of all other checkpoints go."""
        store = self._folder.checkpoints
        return [it.name for it in (*store.published(), *map(store.path_of, (*self._pending, step)))]

    def _publish(self, step: int) -> None:
        if saving := self._pending.pop(step, None):
            self._observer.status(f"saving step {step}")
            began = monotonic() - saving.seconds
            self._deployment.backend.wait(saving.futures)
            self._folder.checkpoints.publish(saving.checkpoint)
            self.saved_step, self._saved_at = step, monotonic()
            self._interval = self._wanted.seconds or max(DEFAULT_SECONDS, _WORK_PER_SAVE * (self._saved_at - began))
            self._observer.status("")
