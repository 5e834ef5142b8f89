"""What kind of fault ended an attempt, and whether another attempt could get past it."""

import re

from distrl.runtime.errors import InputError, NonFiniteError, RunError
from distrl.runtime.workers.failures import WorkerError

# Failures of a link or a device, which another process or moment may not meet.
_PASSING = re.compile(r"Dist(Backend|Network|Store)Error|AcceleratorError|Connection(Reset)?Error")
# A crash that the run itself causes looks like a kill, until it has come back this often.
_SAME_FAULTS = 2


class HungError(RunError):
    """A process stopped answering, or made no progress within the experiment's `timeout`."""


class TimeLimitError(RunError):
    """The whole run took longer than its caller allowed."""


def kind_of(error: RunError) -> str:
    if isinstance(error, WorkerError):
        return "non_finite" if error.exception == NonFiniteError.__name__ else error.kind
    kinds = {InputError: "input", NonFiniteError: "non_finite", HungError: "hung", TimeLimitError: "timeout"}
    return kinds.get(type(error), "other")


def may_pass(error: RunError) -> bool:
    """A run repeats exactly, so bad input, a bug, a NaN or a lack of memory would only come again."""
    kind = kind_of(error)
    if not isinstance(error, WorkerError):
        return kind == "hung"
    return kind == "died" or (
        kind == "other" and (error.args[0].echo or bool(_PASSING.fullmatch(error.exception or "")))
    )


class Restarts:
    """Counts a run's restarts."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._faults: list[object] = []

    @property
    def used(self) -> int:
        return len(self._faults)

    def refusal(self, error: RunError, step: int) -> str | None:
        """Why the fault, which came after that step, gets no restart. Without a reason, it uses one up."""
        where = (error.group, error.rank, error.method) if isinstance(error, WorkerError) else None
        fault = (kind_of(error), where, step)
        if not may_pass(error):
            return "a restart would only meet this again"
        if self.used == self.most:
            return f"all {self.most} of its `restarts` are used"
        if self._faults[-_SAME_FAULTS:] == [fault] * _SAME_FAULTS:
            return f"the same fault came {_SAME_FAULTS + 1} times in a row, at the same place"
        self._faults.append(fault)
        return None
