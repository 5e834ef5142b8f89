"""Runs the lowered calls on weights that are only version numbers, against what the language promises."""

from itertools import product

import pytest

from distrl.compiler.plan.calls import Adopt, Generate, Infer, Sync, Train
from tests.compiler.support import RL, pipeline, planned

STEPS = 12
GENERATE = "samples = rollout.generate(questions, n = 4)"
TRAIN = "actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))), updates = {updates})"
EVALUATE = "report(accuracy = judge.score(rollout.generate(questions)))"
SYNC = "rollout.sync(actor, lag = {lag})"
CHATS = '+data chats: examples { path = "chats.jsonl", batch = 4, max_tokens = 32 }'
SFT = "actor.train(chats, loss = cross_entropy())"


def plan_of(*statements, lag=0, updates=1, changes=()):
    body = "\n".join(statements).replace("{lag}", str(lag)).replace("{updates}", str(updates))
    return planned(RL, pipeline(body), *changes)


def run(plan):
    """For each step and call, the weights that it saw, as (step, updates in it). Also both roles' at the step's end."""
    policy = generator = (0, 0)
    held, seen = {0: policy}, {}
    for step in range(1, STEPS + 1):
        for call in (call for call in plan.calls if call.runs_at(step)):
            if isinstance(call, Sync) and call.hold:
                held[step - 1] = policy
            elif isinstance(call, Sync):
                generator = policy
            elif isinstance(call, Adopt):
                generator = held[max(0, step - call.behind)]
            elif isinstance(call, Generate):
                seen[step, call.id], seen[step, call.id, "policy"] = generator, policy
            elif isinstance(call, Infer | Train):
                seen[step, call.id] = policy
            if isinstance(call, Train):
                policy = (step, policy[1] + 1 if policy[0] == step else 1)
        seen[step, "end"] = policy, generator
    return seen


ORDERS = {
    "last": (GENERATE, TRAIN, SYNC),
    "first": (SYNC, GENERATE, TRAIN),
    "evaluation before": (GENERATE, TRAIN, EVALUATE, SYNC),
    "evaluation after": (GENERATE, TRAIN, SYNC, EVALUATE),
}


@pytest.mark.parametrize(("order", "lag"), [*product(ORDERS, (0, 1, 2, 3)), ("between", 1), ("between", 2)])
def test_training_samples_come_from_the_weights_that_the_lag_names(order, lag):
    seen = run(plan_of(*ORDERS.get(order, (GENERATE, SYNC, TRAIN)), lag=lag))
    for step in range(1, STEPS + 1):
        assert seen[step, "rollout.generate"][0] == max(0, step - 1 - lag)
        if order.startswith("evaluation"):
            assert seen[step, "rollout.generate#accuracy"][0] == max(0, step - lag - (order == "evaluation before"))


def test_a_lag_of_one_is_a_plain_sync_before_the_update():
    calls = [call for call in plan_of(GENERATE, TRAIN, SYNC, lag=1).calls if isinstance(call, Sync | Adopt | Train)]
    assert [(call.op, getattr(call, "hold", None)) for call in calls] == [("sync", False), ("train", None)]


GUARDS = ("{}", "every 2 {{ {} }}", "when step > 3 {{ {} }}")


@pytest.mark.parametrize(("order", "lag"), list(product(ORDERS, (0, 1))))
def test_staleness_sharing_and_checkpoints_match_the_run(order, lag):
    for train, sync in product(GUARDS, GUARDS):
        guarded = {TRAIN: train.format(TRAIN), SYNC: sync.format(SYNC)}
        plan = plan_of(*(guarded.get(each, each) for each in ORDERS[order]), lag=lag)
        seen, generation = run(plan), plan.roles["rollout"].generation
        update = next(call for call in plan.calls if isinstance(call, Train))
        trained = [step for step in range(1, STEPS + 1) if update.runs_at(step)]
        stale = any(seen[step, "rollout.generate"] != seen[step, update.id] for step in trained)
        behind = any(seen[key[:2]] != weights for key, weights in seen.items() if key[2:] == ("policy",))
        assert update.stale_samples >= stale
        assert not (generation.shares_weights_with and behind)
        if any(len(set(seen[step, "end"])) > 1 for step in range(1, STEPS + 1)):
            assert generation.checkpointed or (order, lag, sync) == ("first", 0, "{}")
        if train == sync == "{}":
            assert (update.stale_samples, bool(generation.shares_weights_with)) == (stale, not behind)


@pytest.mark.parametrize(
    "change",
    ["rollout.parallel.tp=2", "actor.parallel.pp=2", "main.share=device", "actor.park=[weights]"],
)
def test_tensors_are_shared_only_between_like_layouts(change):
    assert planned(RL).roles["rollout"].generation.shares_weights_with == "actor"
    assert planned(RL, change).roles["rollout"].generation.shares_weights_with is None


def test_samples_are_not_hoisted_past_their_sync():
    seen = run(plan_of(SFT, SYNC, GENERATE, TRAIN, lag=1, changes=[CHATS]))
    assert [seen[step, "rollout.generate"][0] for step in range(1, 6)] == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("statements", "updates", "passes"),
    [
        ((GENERATE, TRAIN, SYNC), 1, 0),
        ((GENERATE, TRAIN, SYNC), 2, 1),
        ((GENERATE, TRAIN, TRAIN, SYNC), 2, 1),
        ((GENERATE, SFT, TRAIN, SYNC), 1, 1),
        ((SFT, GENERATE, TRAIN, SYNC), 1, 1),
        ((GENERATE, "report(own = actor.log_probs(samples))", TRAIN, SYNC), 2, 1),
        ((GENERATE, "every 2 { report(own = actor.log_probs(samples)) }", TRAIN, SYNC), 2, 2),
        ((GENERATE, SFT, "report(own = actor.log_probs(samples))", TRAIN, SYNC), 1, 2),
    ],
)
def test_old_log_probs_are_from_before_the_first_update_at_the_least_cost(statements, updates, passes):
    plan = plan_of(*statements, updates=updates, changes=[CHATS])
    seen = run(plan)
    assert sum(isinstance(call, Infer) for call in plan.calls) == passes
    for call in (call for call in plan.calls if isinstance(call, Train) and call.loss[0].kind == "ppo_clip"):
        assert [seen[step, call.old_log_probs or call.id][0] for step in (1, 2, 3)] == [0, 1, 2]
        assert not call.stale_samples
