"""The state of users' workers and rewards, across a resume."""

import shutil
import signal

import pytest

from distrl.runtime.errors import RunError
from distrl.runtime.executor.folder import RunFolder
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.stopping import StopRequest
from tests.support.runs import assert_same_results, plan_of

pytestmark = pytest.mark.slow

CODE = """
import random

from distrl.runtime import Worker


class Tally(Worker):
    def __init__(self):
        self.rows, self.dice = 0, random.Random(self.rank)

    def count(self, batch):
        self.rows += len(batch)
        return {"rows": self.rows * self.dp_size, "throw": self.dice.random()}

    def state_dict(self):
        return {"rows": self.rows, "dice": self.dice.getstate()}

    def load_state_dict(self, state):
        self.rows = state["rows"]
        self.dice.setstate(state["dice"])


class Elastic(Tally):
    async def state_dict(self):
        return super().state_dict()

    def reshard_state(self, states):
        return {"rows": sum(state["rows"] for state in states) // self.dp_size, "dice": self.dice.getstate()}


class Opaque(Tally):
    def state_dict(self):
        return {"dice": self.dice}


class Forgetful(Worker):
    def count(self, batch):
        return {}


class Curriculum:
    calls = 0

    def __call__(self, completion):
        self.calls += 1
        return self.calls + len(completion)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
"""
SPEC = """
experiment tallied { steps = 2, checkpoint { every = 1, keep = 1 } }
pool main { device = cpu, devices_per_node = 2 }
data noise: random { batch = 4, max_tokens = 2 }
role tally: worker {
  class = "keeping.py:Tally", pool = main, method count { dispatch = split_reduce, returns = metrics }
}
pipeline { report(seen = tally.count(noise)) }
"""
ALONE = "tally.pool=main[0:1]"


@pytest.fixture
def tally(run, tmp_path):
    def tally(*settings, kind="Tally", out="run"):
        return run(tmp_path / "spec.dsl", *settings, text=SPEC.replace("Tally", kind), out=tmp_path / out)

    (tmp_path / "keeping.py").write_text(CODE)
    return tally


@pytest.mark.devices(2)
def test_each_rank_gets_its_own_state_back(tally):
    tally()
    lines = tally("tallied.steps=4")
    assert [line["seen/rows"] for line in lines] == [4, 8, 12, 16]
    assert_same_results(lines, tally("tallied.steps=4", out="whole"))


@pytest.mark.devices(2)
def test_state_that_met_rows_which_stay_on_a_pool_stays_there(tally, tmp_path):
    tally("noise.stays_on=main")
    assert tally("noise.stays_on=main", "tallied.steps=4")[-1]["seen/rows"] == 16
    assert not list((tmp_path / "run").rglob("*.zip"))
    assert [it.parent.name[-1] for it in sorted((tmp_path / "distrl-site").rglob("*.zip"))] == ["3", "3", "4", "4"]


@pytest.mark.devices(2)
def test_another_layout_needs_the_class_to_say_how(tally):
    tally()
    with pytest.raises(RunError, match=r"`tally` cannot be restored.*layout has changed"):
        tally("tallied.steps=3", ALONE)
    assert tally("tallied.steps=3", ALONE, kind="Elastic")[-1]["seen/rows"] == 12


@pytest.mark.devices(2)
def test_sigterm_saves_a_run_that_has_no_checkpoint_block(session, tally, tmp_path):
    class Preempted(Observer):
        def stepped(self, metrics):
            if metrics["step"] == 2:
                signal.raise_signal(signal.SIGTERM)

    text = SPEC.replace("steps = 2, checkpoint { every = 1, keep = 1 }", "steps = 9")
    with StopRequest(Preempted()) as stop, RunFolder(tmp_path / "run") as folder:
        result = session.run_in(plan_of(tmp_path / "spec.dsl", text=text), folder, stop.observer, stop)
    assert (result.step, result.saved_step) == (2, 2)
    lines = tally("tallied.steps=3")
    assert lines[1] == result.metrics  # it was not run again
    assert lines[2]["seen/rows"] == 12


@pytest.mark.long
def test_what_cannot_be_saved_or_restored_is_refused(tally, tmp_path):
    with pytest.raises(RunError, match=r"state\['dice'\] is a Random"):
        tally(ALONE, kind="Opaque")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
    tally(ALONE)
    with pytest.raises(RunError, match="no longer has `load_state_dict`"):
        tally(ALONE, "tallied.steps=3", kind="Forgetful")
    (file,) = (tmp_path / "run").rglob("*.zip")
    file.write_bytes(file.read_bytes().replace(b"rows", b"rots"))
    with pytest.raises(RunError, match="is damaged"):
        tally(ALONE, "tallied.steps=3")


def test_a_reward_goes_on_from_its_state(run, task, tmp_path):
    (tmp_path / "keeping.py").write_text(CODE)
    settings = (f"judge.function={tmp_path / 'keeping.py'}:Curriculum", "tiny_grpo.checkpoint.every=2")
    whole = run(task, *settings, out=tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "step-000003")
    assert_same_results(run(task, *settings, out=tmp_path / "run"), whole)
    assert whole[2]["reward/mean"] > 18
