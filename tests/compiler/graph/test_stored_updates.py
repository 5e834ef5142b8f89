"""The updates of plans that the first release stored."""

import json

import pytest

from distrl.compiler.plan.file import plan_from_json
from distrl.compiler.plan.losses import on_samples
from distrl.compiler.plan.metric_names import MetricNames
from tests.stored import unpack


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored")) / "plans"


@pytest.mark.parametrize(
    ("name", "changes", "weighted"),
    [("gspo", {}, True), ("custom", {}, True), ("custom", {"updates": 2}, False), ("custom", {"epochs": 2}, False)],
)
def test_an_update_is_weighted_if_it_has_its_old_log_probs(plans, name, changes, weighted):
    document = json.loads((plans / f"{name}.json").read_text())
    next(call for call in document["calls"] if call["op"] == "train").update(changes)
    by_id = {call.id: call for call in plan_from_json(json.dumps(document)).calls}
    assert on_samples(by_id, by_id["actor.train"]).weighted == (weighted,)


def test_training_logs_under_its_roles_though_a_validation_has_the_first_ids(plans):
    prefixes = MetricNames(plan_from_json((plans / "gspo.json").read_text()).calls).prefixes
    generations = [prefixes[f"rollout.generate{number}"] for number in ("", "#2", "#3")]
    assert generations == [["before"], ["rollout"], ["after"]]
