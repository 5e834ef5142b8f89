"""Parking does nothing on a CPU, so this follows the calls that the driver makes."""

from types import SimpleNamespace

import pytest

from distrl.runtime.executor.deployment import Deployment
from tests.support.runs import plan_of
from tests.support.tiny_task import ROLES

PPO = """
role critic: critic { model = tiny, pool = main, optimizer { lr = 1e-3 } }
role second: generator { model = tiny, pool = main, max_new_tokens = 6 }
pipeline {
  samples = rollout.generate(questions)
  advantages = gae(judge.score(samples), critic.values(samples))
  critic.train(samples, loss = value_loss(advantages))
  actor.train(samples, loss = ppo_clip(advantages))
  rollout.sync(actor)
  second.sync(actor)
  report(other = judge.score(second.generate(questions)))
}
"""


class Device:
    """As an engine does, a role wakes at any call but `park`, and a sync wakes its source too."""

    def __init__(self):
        self.awake, self.together = set(), set()

    def on_devices(self, name, *_):
        def call(method, args, **_):
            if method == "park":
                self.awake.discard(name)
            else:
                self.awake |= {name, args[0].source} if method == "receive" else {name}
                self.together.add(tuple(sorted(self.awake)))
            return method

        return SimpleNamespace(ready=call("__init__", ()), call=call)

    def wait(self, futures):
        pass


@pytest.mark.parametrize("stage", ["restore", "save"])
def test_only_the_two_ends_of_a_sync_are_awake_together(task, tmp_path, stage):
    parked = [f"{name}.park=[weights]" for name in ("actor", "critic", "rollout", "second")]
    plan = plan_of(task, "main.device=h100", *parked, text=ROLES + PPO)
    deployment = Deployment(plan, device := Device())
    deployment.start_roles()
    for name in ("actor", "critic"):
        (tmp_path / name).mkdir()
    deployment.restore(tmp_path) if stage == "restore" else deployment.save(tmp_path, 1, [])
    syncs = {("actor", "rollout"), ("actor", "second")} if stage == "restore" else set()
    assert {roles for roles in device.together if len(roles) > 1} == syncs
    assert not device.awake
