"""`--trace` and `--profile`: asks the workers for the detail of each step, and writes what comes back."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from distrl.runtime.executor.folder import RunFolder
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.pending import PendingStep
from distrl.runtime.executor.step import Stepper
from distrl.runtime.files import shown, unused, write_atomically, writing
from distrl.runtime.workers.trace import Detail, Timing, Trace


class Tracer:
    def __init__(self, timeline: Trace, folder: RunFolder, observer: Observer, profiled_step: int | None) -> None:
        self._timeline, self._folder, self._observer = timeline, folder, observer
        self._profiled_step = profiled_step

    def check_steps(self, first: int, last: int) -> None:
        """No error, since the same command must resume the run after that step."""
        if self._profiled_step and not first <= self._profiled_step <= last:
            self._observer.warn(f"step {self._profiled_step} is not profiled: this start runs steps {first} to {last}")
            self._profiled_step = None

    def detail_of(self, step: int) -> Detail:
        return "profile" if step == self._profiled_step else "spans"

    def add(self, step: PendingStep) -> None:
        timings = [timing for future in step.futures for timing in future.timings]
        self._timeline.add(timings, step=step.number)
        if step.number == self._profiled_step:
            self._write_profiles(step.number, timings)
            self._profiled_step = None

    def _write_profiles(self, step: int, timings: list[Timing]) -> None:
        if not any(timing.profile for timing in timings):
            self._observer.warn(f"step {step} has no profile: roles that meet data which `stays_on` a pool give none")
            return
        folder = unused(self._folder.logs, "profile-{}")
        with writing(folder):
            folder.mkdir()
            for timing in timings:
                if timing.profile:
                    call = timing.label.removeprefix(f"{timing.group}.")
                    name = re.sub(r"[^\w.#-]", "_", f"{timing.group}.{call}.rank{timing.rank}")
                    write_atomically(unused(folder, f"{name}.{{}}.json.gz"), timing.profile)
        self._observer.note(f"torch's profile of step {step} is in {shown(folder)}")


class TracedStepper(Stepper):
    """Under a lag the calls of two steps run together, so each call is told its detail as it is submitted."""

    tracer: Tracer | None = None

    def submit_next(self) -> PendingStep:
        backend = self.deployment.backend
        backend.trace(self.tracer.detail_of(self.step.number + 1) if self.tracer else None)
        try:
            return super().submit_next()
        finally:
            backend.trace(None)


@contextmanager
def tracing(folder: RunFolder, observer: Observer, trace: bool, profiled_step: int | None) -> Iterator[Tracer | None]:
    if not (trace or profiled_step):
        yield None
        return
    with Trace(folder.trace_file()) as timeline:
        yield Tracer(timeline, folder, observer, profiled_step)
