"""Rewards that wait for each other, and so end only if the run overlaps them."""

from types import SimpleNamespace

import pytest

from distrl.runtime.executor.cpu_workers import CpuWorkers
from tests.support.runs import plan_of
from tests.support.tiny_task import ROLES

pytestmark = pytest.mark.slow

CODE = """
import time
from pathlib import Path


def meet(completions, trainer_state, own, other, ahead, **kwargs):
    step = trainer_state.global_step + 1
    Path(f"{own}-{step}").touch()
    while not Path(f"{other}-{min(step + ahead, trainer_state.max_steps)}").exists():
        time.sleep(0.01)
    return [trainer_state.epoch + (own < other)] * len(completions)
"""
PIPELINE = """
role judge: reward {{ function = "{0}/meeting.py:meet", args {{ own = "{0}/a", other = "{0}/b", ahead = {1} }} }}
role second: reward {{ function = "{0}/meeting.py:meet", args {{ own = "{0}/b", other = "{0}/a", ahead = {2} }} }}
pipeline {{
  samples = rollout.generate(questions, n = 2)
  reward = judge.score(samples) + second.score(samples)
  actor.train(samples, loss = ppo_clip(grpo(reward)))
  rollout.sync(actor, lag = {1})
}}
"""


def rewards(run, task, folder, ahead, *settings):
    (folder / "meeting.py").write_text(CODE)
    (folder / "a-0").touch()
    text = ROLES.partition("role judge")[0] + PIPELINE.format(folder, *ahead)
    return [line["reward/mean"] for line in run(task, *settings, text=text)]


def test_two_rewards_score_at_once(run, task, tmp_path):
    # A step is 3 of the 8 rows, and each reward gives the passes that are done.
    assert rewards(run, task, tmp_path, (0, 0)) == [1, 1 + 2 * 3 / 8, 1 + 2 * 6 / 8]


@pytest.mark.devices(2)
def test_the_generator_samples_the_next_step_while_a_reward_scores(run, task, tmp_path):
    """The first reward ends a step only when the second has been given the next step's samples."""
    apart = ("main.devices_per_node=2", "actor.pool=main[0:1]", "rollout.pool=main[1:2]")
    assert rewards(run, task, tmp_path, (1, -1), *apart) == [1, 1 + 2 * 3 / 8, 1 + 2 * 6 / 8]


STEP = """
role other: reward { function = "rewards.py:constant" }
pipeline {
  samples = rollout.generate(questions, n = 2)
  actor.train(samples, loss = ppo_clip(grpo(%s)))
  rollout.sync(actor, lag = %d)
  every 2 { report(accuracy = other.score(rollout.generate(questions))) }
}
"""


@pytest.mark.parametrize(
    ("reward", "lag", "processes"),
    [
        ("judge.score(samples)", 0, 1),
        ("judge.score(samples)", 1, 4),
        ("judge.score(samples) + other.score(samples)", 0, 4),
    ],
)
def test_workers_share_a_process_where_nothing_could_overlap(task, reward, lag, processes):
    def on_cpu(name, process, spec):
        used.add(process)
        return SimpleNamespace(call=lambda *_, **__: SimpleNamespace(get=dict))

    used = set()
    CpuWorkers(plan_of(task, text=ROLES + STEP % (reward, lag)), SimpleNamespace(on_cpu=on_cpu, wait=len)).start()
    assert len(used) == processes
