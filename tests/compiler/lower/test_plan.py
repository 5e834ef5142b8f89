import pytest

from distrl.compiler.driver import FoundDevice
from distrl.compiler.plan.calls import Guard
from distrl.compiler.plan.formulas import inputs_in
from distrl.compiler.plan.placement import Slice
from tests.compiler.graph.test_pipelines import ANCHOR, DAPO, OTHER
from tests.compiler.support import RL, codes, pipeline, planned

pytestmark = pytest.mark.usefixtures("empty_hub")


def calls(plan):
    return {call.id: call for call in plan.calls}


def test_row_counts_lengths_and_settings_follow_the_graph():
    by_id = calls(planned("grpo_7b.dsl", "rollout.temperature=0.7"))
    samples, train = by_id["rollout.generate"].result, by_id["actor.train"]
    assert (samples.rows, samples.group, samples.prompt_tokens, samples.new_tokens) == (2048, 8, 1024, 2048)
    assert by_id["grpo"].result.lineage == train.rows == "rollout.generate"
    assert [(term.kind, term.weight, term.inputs, term.settings) for term in train.loss] == [
        ("ppo_clip", 1, {"advantages": "grpo"}, {"low": 0.2, "high": 0.2, "dual": None}),
        ("kl", 0.001, {"log_probs": "anchor.log_probs"}, {"estimator": "k3"}),
    ]
    assert train.temperature == by_id["anchor.log_probs"].temperature == by_id[train.old_log_probs].temperature == 0.7
    assert by_id["rollout.generate#accuracy"].temperature == 0


def test_reward_arithmetic_is_one_call():
    reward = "(judge.score(samples) - 1) / 2 - 0.25 * (actor.log_probs(samples) - anchor.log_probs(samples))"
    combine = calls(planned(RL, ANCHOR, ("judge.score(samples)", reward)))["combine"]
    assert inputs_in(combine.formula) == ["judge.score", "actor.log_probs", "anchor.log_probs"]
    assert (combine.result.grain, combine.rows, combine.result.names) == ("both", "rollout.generate", ("reward",))


def test_a_filter_starts_a_lineage_and_redoes_its_sources():
    by_id = calls(planned(RL, pipeline(DAPO)))
    assert by_id["informative"].redo == ("questions.draw", "rollout.generate", "judge.score", "overlong", "combine")
    assert by_id["grpo"].samples == by_id["rewards_of"].result.lineage == "informative"


@pytest.mark.parametrize(
    ("first", "second", "guards"),
    [
        ("every 4", "every 6", [("every", 2)]),
        ("when step > 5", "when step > 2", [(">", 2)]),
        ("every 2", "every 3", []),
    ],
)
def test_data_is_drawn_once_for_all_its_uses(first, second, guards):
    use = "{ student.train(noise, loss = cross_entropy()) }"
    plan = planned("tiny_sft.dsl", "tiny_sft.steps=20", (use[2:-2], f"{first} {use}\n{second} {use}"))
    assert [call.guards for call in plan.calls if call.op == "draw"] == [tuple(Guard(*each) for each in guards)]


def test_data_knows_its_model_columns_and_home():
    plan = planned(RL, "questions.stays_on=main", ("steps = 12", "passes = 2"))
    assert (plan.data["questions"].model, plan.data["questions"].needs) == ("tiny", {"judge": ("answer",)})
    assert (plan.roles["judge"].stays_on, plan.experiment.training_data) == ("main", "questions")


def test_a_generator_loads_its_policys_model_in_its_own_dtype():
    plan = planned(RL, OTHER, "other.dtype=bf16", "rollout.model=other")
    assert (plan.roles["rollout"].model, plan.roles["rollout"].dtype, list(plan.models)) == ("tiny", "bf16", ["tiny"])


@pytest.mark.parametrize(
    ("changes", "sets"),
    [
        ((), ["actor+rollout"]),
        (("rollout.pool=main[0:1] + main[1:2]",), ["actor+rollout"]),
        (("rollout.pool=main[0:1]",), ["actor", "rollout"]),
        (("main.share=device",), ["actor", "rollout"]),
        (('actor.env.A="1"',), ["actor", "rollout"]),
        (('actor.env.A="1"', "main.share=process"), ["actor+rollout"]),
    ],
)
def test_roles_share_processes_on_exactly_the_same_devices(changes, sets):
    assert list(planned(RL, *changes).process_sets) == sets


def test_an_edge_has_its_own_processes_and_layers():
    plan = planned("edge_cloud.dsl")
    own, edge = plan.roles["student"].parts
    assert [(chunk.first_layer, chunk.layers) for chunk in own.chunks + edge.chunks] == [
        (1, 13),
        (14, 13),
        (0, 1),
        (27, 1),
    ]
    assert plan.process_sets[edge.processes].devices == (Slice("onsite", 0, 1),)
    assert (own.groups.tp[0], edge.groups.tp) == ((0, 1), ((0,),))


def test_a_launch_binds_auto_devices_and_checks_them():
    assumed, bound = planned("sums.dsl"), planned("sums.dsl", found={"local": FoundDevice("h100", 2**36)})
    assert [(plan.pools["local"].assumed, plan.roles["actor"].dtype) for plan in (assumed, bound)] == [
        (True, "fp32"),
        (False, "bf16"),
    ]
    assert codes("sums.dsl", found={"local": FoundDevice("h100", 2**30)}) == ["out-of-memory"]


def test_auto_sizes_are_resolved_to_a_legal_layout():
    actor = planned("grpo_7b.dsl", "actor.parallel.tp=auto", "actor.parallel.pp=auto").roles["actor"]
    assert (actor.parallel.world, sum(actor.layers), 28 % actor.parallel.tp) == (16, 28, 0)
