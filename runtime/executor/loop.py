"""The main loop."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from distrl.runtime.executor.monitor import HealthMonitor
from distrl.runtime.executor.pending import PendingStep
from distrl.runtime.executor.recorder import Recorder
from distrl.runtime.executor.saving import Saver
from distrl.runtime.executor.step import Stepper

_Item = TypeVar("_Item")


def train(steps: Stepper, log: Recorder, health: HealthMonitor, saver: Saver, stopping: Callable[[], bool]) -> None:
    """Runs the steps that are left. A step is the plan's calls: draw, generate, score, advantages, train and sync."""

    def submitted() -> Iterator[PendingStep]:
        # Workers take calls in order, so what is asked here sees this step done and the next not begun.
        while steps.remaining and not stopping():
            step = steps.submit_next()
            health.request_timings(step.number)
            steps.evaluate_if_due()
            saver.start_if_due(step)
            yield step
        steps.settle()

    if steps.step.number == 0 and steps.evaluate_if_due():
        saver.check_metric(steps.step)
        log.record(steps.step)
    for step in _prefetched(submitted(), steps.lookahead):
        steps.wait(step)
        log.record(step)
        health.find_stragglers(step.number)
        saver.finish(step)
    if stopping():
        saver.save_latest()


def _prefetched(items: Iterable[_Item], ahead: int) -> Iterator[_Item]:
    """Gives each item once that many later ones have been taken, or there are no more."""
    taken: deque[_Item] = deque()
    for item in items:
        taken.append(item)
        if len(taken) > ahead:
            yield taken.popleft()
    yield from taken
