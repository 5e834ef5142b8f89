"""What the user's code prints in a run."""

import pytest

from distrl.runtime.errors import RunError
from tests.runtime.executor.test_resume import Notes
from tests.support.tiny_task import ROLES

pytestmark = pytest.mark.slow

CODE = """
import os, sys, time
from pathlib import Path

def score(completion, api_key):
    os.system(f"echo a child has {api_key}")
    return len(completion.encode())

def failing(completion, api_key):
    print("last words", end="")
    raise ValueError

def advantages(rewards):
    print("from the advantages", file=sys.stderr)
    return rewards

def loss(log_probs, advantages):
    print("from the", "loss\\nin two lines")
    return -advantages * log_probs

class Talker:
    def talk(self, rows):
        print("a row of", len(rows))
        deadline = time.monotonic() + 60
        while not Path(__file__).with_name("run").joinpath("logs/prints.log").exists():
            assert time.monotonic() < deadline, "nothing arrives during a call"
            time.sleep(0.01)
"""
PIPELINE = """
pipeline {
  samples = rollout.generate(questions, n = 2)
  advantages = custom_advantages("FILE:advantages", judge.score(samples))
  actor.train(samples, loss = custom_loss("FILE:loss", advantages = advantages))
  rollout.sync(actor)
}
"""
TALKING = """
experiment talk { steps = 1 }
pool main { device = cpu, devices_per_node = 2 }
data noise: random { batch = 4, max_tokens = 2 }
role talker: worker { class = "talking.py:Talker", pool = main, method talk { dispatch = split_reduce } }
pipeline { talker.talk(noise) }
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "talking.py").write_text(CODE)
    return tmp_path / "talking.py"


@pytest.fixture
def train(run, task, code, tmp_path):
    def train(function, *settings, observer=None):
        judge = f"judge.function={code}:{function}", "judge.args.api_key=made-up-key", "tiny_grpo.steps=1"
        text = ROLES + PIPELINE.replace("FILE", str(code))
        run(task, *judge, *settings, text=text, out=tmp_path / "run", observer=observer)

    return train


def printed(tmp_path, name="prints.log"):
    return set((tmp_path / "run/logs" / name).read_text().splitlines()[1:])


def test_rewards_advantages_and_losses_reach_one_log_which_the_console_names_once(train, tmp_path):
    (theirs := tmp_path / "run/logs/prints.log").parent.mkdir(parents=True)
    theirs.write_text("mine")
    train("score", "judge.workers=2", observer=(observer := Notes()))
    assert printed(tmp_path, "prints-2.log") == {
        "[judge rank 0] a child has ***",
        "[judge rank 1] a child has ***",
        "[advantage worker rank 0] from the advantages",
        "[actor rank 0] from the loss",
        "[actor rank 0] in two lines",
    }
    assert [it for it in observer.notes if "prints" in it] == [
        f"what your code prints is in {theirs.parent}/prints-2.log"
    ]
    assert theirs.read_text() == "mine"


@pytest.mark.long
@pytest.mark.devices(1.5)  # a failure ends the warm processes
def test_what_comes_just_before_a_failure_arrives(train, tmp_path):
    with pytest.raises(RunError, match="ValueError"):
        train("failing")
    assert printed(tmp_path) == {"[judge rank 0] last words"}


@pytest.mark.long
@pytest.mark.devices(1.5)
def test_a_reward_and_a_loss_on_a_site_print_there(train, tmp_path):
    train("score", "questions.stays_on=main")
    lines = printed(tmp_path)
    assert {line.partition(" rank")[0] for line in lines} == {"[judge", "[advantage worker on main", "[actor"}
    assert all("site-" in line for line in lines)


@pytest.mark.devices(2)
def test_each_rank_of_a_worker_is_heard_during_its_call(run, code, tmp_path):
    run(tmp_path / "spec.dsl", text=TALKING, out=tmp_path / "run")
    assert printed(tmp_path) == {"[talker rank 0] a row of 2", "[talker rank 1] a row of 2"}


@pytest.mark.devices(2)
def test_a_worker_that_meets_rows_of_a_site_prints_there(run, code, tmp_path):
    run(tmp_path / "spec.dsl", "noise.stays_on=main", text=TALKING, out=tmp_path / "run")
    first, second = sorted(printed(tmp_path))
    assert "a row" not in first + second
    with open(second.split()[-3]) as site_log:
        assert "[talker rank 1] a row of 2\n" in site_log.read()
