"""Writes down each finished step: in the run's folder, for the trackers, and for whoever watches."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from distrl.runtime.errors import InputError
from distrl.runtime.executor.folder import FALLBACKS, METRICS, SAMPLES, RunFolder
from distrl.runtime.executor.metrics import collect_metrics
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.pending import PendingStep
from distrl.runtime.rewards.fallbacks import Fallback, FallbackLog
from distrl.runtime.tracking.trackers import Trackers

_MOST_DEAD_STEPS = 3


@dataclass
class RunResult:
    step: int  # the last that is done
    last_step: int = 0  # the experiment's
    metrics: dict[str, Any] = field(default_factory=dict)  # of `step`, if it was run now
    step_seconds: list[float] = field(default_factory=list)
    peak_memory_bytes: int = 0
    saved_step: int = 0


@dataclass(frozen=True)
class Entry:
    """All that is written down of a step, fetched from the workers."""

    step: PendingStep
    metrics: dict[str, Any]
    samples: list[dict[str, Any]]
    fallbacks: list[Fallback]


def entry_of(step: PendingStep) -> Entry:
    samples = [{"step": step.number} | row for shown in step.samples for row in shown.get()]
    return Entry(step, collect_metrics(step), samples, [it for future in step.fallbacks for it in future.get()])


class Recorder:
    def __init__(
        self,
        result: RunResult,
        folder: RunFolder,
        trackers: Trackers,
        observer: Observer,
        on_step: Callable[[PendingStep], None],
    ) -> None:
        self._result, self._folder, self._trackers = result, folder, trackers
        self._observer, self._on_step = observer, on_step
        self._fallback_log = FallbackLog(observer.warn)
        self._dead_steps: Counter[str] = Counter()  # in a row, by environment

    def record(self, entry: Entry) -> None:
        result, folder, step, metrics = self._result, self._folder, entry.step, entry.metrics
        folder.append(SAMPLES, entry.samples)
        folder.append(FALLBACKS, self._fallback_log.record(step.number, entry.fallbacks))
        folder.append(METRICS, [metrics])
        self._trackers.write(step.number, metrics)
        if step.last_step != result.last_step:
            self._observer.started(step.number, step.last_step)
        result.step, result.last_step, result.metrics = step.number, step.last_step, metrics
        result.step_seconds += [step.seconds] * bool(step.number)
        self._observer.stepped(metrics)
        self._on_step(step)
        self._check_environments(metrics)

    def _check_environments(self, metrics: dict[str, Any]) -> None:
        """One that is down would use up the data, with nothing trained."""
        for name in (key.removesuffix("/segments") for key in metrics if key.endswith("/segments")):
            is_dead = metrics[f"{name}/segments"] == 0 and metrics.get(f"{name}/fallbacks")
            self._dead_steps[name] = self._dead_steps[name] + 1 if is_dead else 0
            if self._dead_steps[name] == _MOST_DEAD_STEPS:
                raise InputError(
                    f"every episode of `{name}` failed in {_MOST_DEAD_STEPS} steps in a row; see {FALLBACKS}"
                )
