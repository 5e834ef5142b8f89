"""Which terms are importance-weighted, and at which temperature each reads its log-probs."""

import pytest

from distrl.compiler.plan.losses import on_samples
from tests.compiler.support import RL, compiled, planned

LOSS, SYNC = "ppo_clip(grpo(reward))", "rollout.sync(actor)"
CUSTOM = 'custom_loss("algorithms/custom.py:weighted_likelihood", advantages = grpo(reward))'
TEACHER = (SYNC, "")


@pytest.mark.parametrize(
    ("loss", "changes", "temperature", "weighted"),
    [
        (LOSS, [], 0.6, (True,)),
        (f"{LOSS}, cap = off", [], 0.6, (False,)),
        ("cross_entropy()", [], 1.0, (False,)),
        (f"{LOSS} + cross_entropy()", [], 0.6, (True, False)),
        (CUSTOM, [], 0.6, (True,)),
        (CUSTOM, [TEACHER], 1.0, (False,)),
        (CUSTOM.replace("grpo(reward)", "actor.log_probs(samples)"), [TEACHER], 0.6, (False,)),
        (CUSTOM.replace("grpo", "reinforce"), ["rollout.temperature=0"], 1.0, (False,)),
    ],
)
def test_temperatures_and_weights(loss, changes, temperature, weighted):
    by_id = {call.id: call for call in planned(RL, (LOSS, loss), "rollout.temperature=0.6", *changes).calls}
    train = by_id["actor.train"]
    assert (train.temperature, on_samples(by_id, train).weighted) == (temperature, weighted)


@pytest.mark.parametrize("loss", [LOSS, CUSTOM, "cross_entropy()"])
def test_any_loss_overlaps_under_a_lag(loss):
    for lag in (0, 1):
        calls = planned(RL, (LOSS, loss), (SYNC, f"rollout.sync(actor, lag = {lag})")).calls
        assert [call.stale_samples for call in calls if call.op == "train"] == [bool(lag)]


def test_a_weighted_custom_loss_gets_old_log_probs_for_its_later_updates():
    for more, old in [("updates = 2", "actor.train.old_log_probs"), ("updates = 2, cap = off", None)]:
        calls = planned(RL, (LOSS, f"{CUSTOM}, {more}")).calls
        assert [call.old_log_probs for call in calls if call.op == "train"] == [old]


def test_epsilon_is_told_both_sides_of_the_clip():
    (diagnostic,) = compiled(RL, (LOSS, "ppo_clip(grpo(reward), epsilon = 0.1)")).diagnostics
    assert "`low = 0.1, high = 0.1`" in diagnostic.help
