"""Adding a validation leaves training's calls, their ids and the names of their metrics as they are."""

import pytest

from distrl.compiler.plan.calls import Generate
from distrl.compiler.plan.metric_names import MetricNames
from tests.compiler.graph.test_pipelines import DAPO
from tests.compiler.support import RL, codes, pipeline, planned

HOLDOUT = '+data holdout: prompts { path = "x.jsonl", batch = 8, max_tokens = 8 }'
SAMPLE, SYNC = "samples = rollout.generate(questions, n = 4)", "rollout.sync(actor)"
TRAIN = "actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))"
TRAININGS = {
    "dapo": DAPO,
    "remax": f"""{SAMPLE}
        greedy = judge.score(rollout.generate(questions, temperature = 0))
        actor.train(samples, loss = ppo_clip(remax(judge.score(samples), greedy)), updates = 2)
        rollout.sync(actor, lag = 1)""",
    "a reward that is only logged": f"""{SAMPLE}
        reward = judge.score(samples)
        actor.train(samples, loss = cross_entropy())
        {SYNC}""",
}
VALIDATIONS = [
    "when step == 1 { report(val = judge.score(rollout.generate(holdout))) }",
    "report(val = 2 * judge.score(rollout.generate(questions, n = 2)))",
    "every 2 { report(rollout = judge.score(rollout.generate(holdout))) }",
    "every 2 { seen = judge.score(rollout.generate(holdout)) }",
]


def facts(body):
    calls = planned(RL, pipeline(body), HOLDOUT).calls
    names = MetricNames(calls)
    return {call.id: (call, names.prefixes.get(call.id), names.means[call.id]) for call in calls}


@pytest.mark.parametrize("validation", VALIDATIONS)
@pytest.mark.parametrize("training", TRAININGS)
def test_training_is_the_same_with_a_validation(training, validation):
    alone = facts(TRAININGS[training])
    for body in (f"{validation}\n{TRAININGS[training]}", f"{TRAININGS[training]}\n{validation}"):
        both = facts(body)
        assert {id: both[id] for id in alone} == alone
        own = {name for _, prefixes, _ in alone.values() for name in prefixes or ()}
        added = [prefixes for id, (_, prefixes, _) in both.items() if id not in alone and prefixes]
        assert len(added) == 2
        assert not any(own.intersection(prefixes) for prefixes in added)


def generators(body):
    return {id: prefixes for id, (call, prefixes, _) in facts(body).items() if isinstance(call, Generate)}


def test_a_call_that_nothing_trains_on_logs_under_its_reports_name():
    check = "report({} = judge.score(rollout.generate(holdout)))".format
    body = f"when step == 1 {{ {check('a')} }}\n{SAMPLE}\n{TRAIN}\n{SYNC}\nevery 2 {{ {check('a')}\n{check('b')} }}"
    assert generators(body) == {
        "rollout.generate#a": ["a"],
        "rollout.generate": ["rollout"],
        "rollout.generate#a#2": ["a"],
        "rollout.generate#b": ["b"],
    }
    assert generators(check("right")) == {"rollout.generate": ["rollout", "right"]}


def test_a_validation_cannot_take_the_name_of_trainings_rewards():
    found = facts(f"every 2 {{ reward = judge.score(rollout.generate(holdout)) }}\n{DAPO}")
    assert sorted(name for *_, means in found.values() for name in means) == ["reward", "reward#2"]


def test_updates_share_a_name_only_if_they_never_meet():
    body = f"{SAMPLE}\nwhen step < 3 {{ {TRAIN} }}\nwhen step >= 3 {{ {TRAIN} }}\nevery 2 {{ {TRAIN} }}\n{SYNC}"
    prefixes = [prefixes for call, prefixes, _ in facts(body).values() if call.op == "train"]
    assert prefixes == [["actor"], ["actor"], ["actor#2"]]


CHECK = "report(val = judge.score(rollout.generate(questions)))"
REFILLED = """more = rollout.generate(questions, n = 2)
report(val = rewards_of(informative(more, judge.score(more), refill = 1)))"""
STEP = f"{SAMPLE}\n{TRAIN}"


@pytest.mark.parametrize(
    ("body", "moves"),
    [
        (f"when step == 1 {{ {CHECK} }}\nwhen step > 1 {{ {STEP} }}", True),
        (f"every 2 {{ {STEP} }}\nevery 3 {{ {CHECK} }}", True),
        (f"every 2 {{ {STEP} }}\nevery 4 {{ {CHECK} }}", False),
        (f"when step < 3 {{ {STEP} }}\nwhen step >= 3 {{ {STEP} }}\n{CHECK}", False),
        (f"{SAMPLE}\nwhen step > 3 {{ {TRAIN} }}\n{CHECK}", False),
        (f"{STEP}\n{REFILLED}", True),
    ],
)
def test_a_validation_that_would_move_trainings_place_in_the_data_is_refused(body, moves):
    assert codes(RL, pipeline(f"{body}\n{SYNC}")) == ["moves-training-data"] * moves
