"""The main loop."""

from collections import deque
from collections.abc import Callable

from distrl.runtime.errors import RunError
from distrl.runtime.executor.faults import may_pass
from distrl.runtime.executor.monitor import HealthMonitor
from distrl.runtime.executor.pending import PendingStep
from distrl.runtime.executor.recorder import Recorder, entry_of
from distrl.runtime.executor.saving import Saver
from distrl.runtime.executor.step import Stepper


def train(steps: Stepper, log: Recorder, health: HealthMonitor, saver: Saver, stopping: Callable[[], bool]) -> None:
    """Runs the steps that are left. A step is the plan's calls: draw, generate, score, advantages, train and sync."""
    submitted: deque[PendingStep] = deque()

    def finish_all_but(latest: int) -> None:
        while len(submitted) > latest:
            steps.wait(step := submitted.popleft())
            log.record(entry_of(step))
            health.find_stragglers(step.number)
            saver.finish(step)

    if steps.step.number == 0 and steps.due_evaluation:
        _evaluate(steps, log, saver)
        log.record(entry_of(steps.step))
    while steps.remaining and not stopping():
        # Workers take calls in order, so what is asked here sees this step done and the next not begun.
        submitted.append(step := steps.submit_next())
        health.request_timings(step.number)
        saver.start_if_due(step)
        if steps.due_evaluation:
            steps.settle()
            finish_all_but(1)
            _evaluate(steps, log, saver)
        finish_all_but(steps.lookahead)
    steps.settle()
    finish_all_but(0)
    if stopping():
        saver.save_latest()


def _evaluate(steps: Stepper, log: Recorder, saver: Saver) -> None:
    """A failed evaluation must not cost the step's checkpoint, and after a failure no worker can be asked for it."""
    steps.wait(step := steps.step)
    unevaluated = entry_of(step) if saver.wait_until_written(step) else None
    try:
        steps.evaluate()
    except RunError as error:
        if unevaluated and not may_pass(error):  # after any other fault, a restart evaluates this step again
            log.record(unevaluated)
            saver.publish_unevaluated(step)
        raise
    saver.rank(step)
