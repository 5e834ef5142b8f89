"""Which faults get a restart."""

from dataclasses import replace

import pytest

from distrl.runtime.executor.faults import HungError, Restarts
from distrl.runtime.workers.failures import Failure, ProcessInfo, WorkerError

DEATH = Failure(group="actor", method="train", process=ProcessInfo(1, "a", 7, "cpu"), kind="died", cause="")


@pytest.mark.parametrize(
    ("changes", "restarts"),
    [
        ({}, True),
        ({"kind": "other", "exception": "RuntimeError", "echo": True}, True),
        ({"kind": "other", "exception": "KeyError", "cause": "except ConnectionError:"}, False),
        ({"kind": "other", "exception": "NonFiniteError"}, False),
        ({"kind": "out_of_memory"}, False),
        ({"kind": "input"}, False),
    ],
)
def test_only_a_fault_that_may_pass_gets_a_restart(changes, restarts):
    assert (Restarts(1).refusal(WorkerError(replace(DEATH, **changes)), 0) is None) == restarts


def test_restarts_end_when_they_are_used_or_get_nowhere():
    few, many = Restarts(2), Restarts(100)
    assert [few.refusal(HungError(), step) is None for step in (1, 2, 3)] == [True, True, False]
    assert [many.refusal(WorkerError(DEATH), step) is None for step in (1, 2, 2, 2)] == [True, True, True, False]
