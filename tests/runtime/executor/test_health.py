"""The check and the `health` block, on real processes that are really slowed."""

import random
from contextlib import ExitStack

import pytest

from distrl.runtime.executor.monitor import SlowError
from distrl.runtime.executor.observer import Observer
from tests.runtime.executor.supervised import TINY_SFT
from tests.support.runs import lines_of, plan_of, results
from tests.support.throttle import at_half_speed

pytestmark = [pytest.mark.slow, pytest.mark.devices(2)]

TWO = "main.devices_per_node=2"
# A wide tolerance, since other programs may share the machine.
WATCHED = (TWO, "health.every=4", "health.tolerance=25%")


class Throttler(Observer, ExitStack):
    """Slows the process once the check before training has passed."""

    def __init__(self, pid):
        super().__init__()
        self.pid, self.warnings = pid, []

    def started(self, first_step, last_step):
        self.enter_context(at_half_speed(self.pid, 0.001))

    def warn(self, text):
        self.warnings.append(text)


@pytest.fixture(scope="module")
def pid(session):
    return session.examine(plan_of(TINY_SFT, TWO)).readings[1].rank.pid


def test_a_slow_rank_is_named_alone_before_training(run, pid, tmp_path):
    with at_half_speed(pid), pytest.raises(SlowError) as raised:
        run(TINY_SFT, *WATCHED, "health.on_slow=stop", out=tmp_path)
    finding, ending = str(raised.value).splitlines()
    assert finding.startswith(f"pool `main` rank 1 on 127.0.0.1 (cpu, pid {pid}) computes slowly")
    assert ending.endswith("the run did not start")


def test_a_rank_that_turns_slow_stops_the_run_after_a_checkpoint(run, pid, tmp_path):
    with Throttler(pid) as observer, pytest.raises(SlowError) as raised:
        run(TINY_SFT, *WATCHED, "health.on_slow=stop", "tiny_sft.steps=200", out=tmp_path, observer=observer)
    finding, ending = str(raised.value).splitlines()
    last = lines_of(tmp_path)[-1]["step"]
    assert finding.startswith(f"`student` rank 1 on 127.0.0.1 (pid {pid}) is slow")
    assert ending.endswith(f"stopped after step {last}, with a checkpoint")
    assert (tmp_path / "checkpoints" / f"step-{last:06d}").is_dir()


@pytest.mark.long
@pytest.mark.parametrize("layout", ["dp=2", "tp=2", "pp=2", "cp=2"])
def test_watching_warns_of_the_right_rank_and_changes_no_result(run, pid, layout):
    # The timed products must outlast the throttle's pauses, or those fall mostly into the waits between them.
    sizes = ("tiny.hidden=256", "tiny.context=256", "noise.max_tokens=256")
    settings = (f"student.parallel.{layout}", "tiny_sft.steps=30", *sizes)
    with Throttler(pid) as observer:
        watched = run(TINY_SFT, *WATCHED, *settings, "health.every=5", observer=observer)
    assert {warning.partition(" on ")[0] for warning in observer.warnings} == {"`student` rank 1"}
    assert results(watched) == results(run(TINY_SFT, TWO, *settings))


@pytest.mark.long
@pytest.mark.devices(4)
@pytest.mark.parametrize("throttled", [True, False])
def test_twenty_trials_of_the_check(session, throttled):
    plan, source, right = plan_of(TINY_SFT, "main.devices_per_node=4"), random.Random(0), 0
    ranks = [reading.rank for reading in session.examine(plan).readings]
    for _ in range(20):
        slowed = [source.choice(ranks)] if throttled else []
        with ExitStack() as stack:
            for rank in slowed:
                stack.enter_context(at_half_speed(rank.pid))
            findings = session.examine(plan).findings
        right += [(it.kind, *it.ranks) for it in findings] == [("compute", rank) for rank in slowed]
        print([rank.rank for rank in slowed], [finding.message for finding in findings])
    print(f"{right} of 20 verdicts were right")
    assert right >= 19
