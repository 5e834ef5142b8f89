import pytest

from distrl.compiler.estimate.annotate import estimate_of
from distrl.compiler.search.budgets import fill_budgets
from distrl.compiler.search.remedies import remedies
from tests.compiler.estimate.specs import GIB, SPECS, SUPERVISED, compiled, held, plan_of

ROOMY = "main.memory=1TiB"
LLAMA = 8_030_261_248


@pytest.mark.parametrize("spec", ["grpo_7b", "ppo_async", "moe_30b", "edge_cloud"])
def test_the_examples_stay_under_80_percent(spec):
    result = compiled(spec)
    assert result.diagnostics == []
    assert all(0.1 < usage.fraction <= 0.8 for usage in result.plan.estimate.devices)


def test_mixed_precision_adam_takes_18_bytes_a_parameter():
    own = held(plan_of(SUPERVISED, ROOMY), "r.train")["r"]
    assert (own.weights, own.gradients, own.optimizer) == (2 * LLAMA, 4 * LLAMA, 12 * LLAMA)


def test_offload_moves_bytes_from_each_device_to_its_node():
    plain = held(plan_of(SUPERVISED, ROOMY), "r.train")["r"]
    plan = plan_of(SUPERVISED, ROOMY, "r.offload=[optimizer, activations]")
    own = held(plan, "r.train")["r"]
    assert own.optimizer == 0
    assert own.activations < plain.activations / 10
    assert plan.estimate.host_bytes["main"] == pytest.approx(8 * (plain.total - own.total), rel=0.01)


def test_a_cpu_gains_nothing_by_offloading_or_parking():
    lean = "actor.offload=[optimizer, activations]", "actor.park=[weights, optimizer]"
    plain, same = (plan_of("sums", *each, "rollout.park=[weights]").estimate for each in ([], lean))
    assert (same.devices, same.host_bytes, same.step_seconds) == (plain.devices, plain.host_bytes, plain.step_seconds)


def test_colocated_roles_add_up_unless_they_are_parked():
    together = held(plan_of("grpo_7b"), "rollout.generate")
    assert min(together["actor"].optimizer, together["anchor"].weights, together["rollout"].kv_cache) > GIB
    assert not together["actor"].activations
    plan = plan_of("grpo_7b", "actor.park=[weights, optimizer]", "anchor.park=[weights]")
    parked = held(plan, "rollout.generate")
    assert parked["actor"].total == parked["anchor"].total == 0
    assert held(plan, "rollout.sync")["actor"].weights == together["actor"].weights
    assert held(plan, "actor.train")["rollout"].kv_cache == 0


def test_a_generator_that_shares_weights_holds_none():
    plan = plan_of("grpo_7b", "actor.parallel.pp=1")
    assert plan.roles["rollout"].generation.shares_weights_with == "actor"
    assert held(plan, "rollout.generate")["rollout"].weights == 0


def test_a_lagging_generator_holds_its_next_weights_on_the_host():
    assert plan_of("ppo_async").estimate.host_bytes["sample"] == 0
    plan = plan_of((SPECS / "ppo_async.dsl").read_text().replace("lag = 1", "lag = 2"))
    assert plan.estimate.host_bytes["sample"] == 2 * 8 * held(plan, "rollout.generate")["rollout"].weights


def test_the_kv_cache_counts_a_groups_prompt_once():
    own = held(plan_of("grpo_7b"), "rollout.generate")["rollout"]
    tokens = 256 // 8 * (1024 + 8 * (2048 + 16))  # each row may copy the last page of its prompt
    assert own.kv_cache == tokens * 28 * 2 * (4 // 2) * 128 * 2


def test_ep_shards_a_generators_experts():
    sizes = ROOMY, "actor.model=qwen30b", "anchor.model=qwen30b", "rollout.model=qwen30b", "rollout.parallel.tp=1"
    whole, sharded = (
        held(plan_of("grpo_7b", *sizes, f"rollout.parallel.ep={ep}"), "rollout.generate") for ep in (1, 8)
    )
    experts = 48 * 128 * 3 * 2048 * 768
    assert whole["rollout"].weights - sharded["rollout"].weights == 2 * experts * 7 // 8


def test_the_fullest_device_is_in_the_heaviest_stage():
    [usage] = plan_of(SUPERVISED, ROOMY, "r.parallel.pp=4", "r.parallel.layers=[2, 4, 22, 4]").estimate.devices
    assert usage.device == 4


def test_both_sides_of_an_edge_are_counted():
    plan = plan_of("edge_cloud")
    layer = (7_615_616_512 - 2 * 152_064 * 3584 - 3584) // 28
    assert held(plan, "student.train", "onsite")["student"].weights == 2 * (7_615_616_512 - 26 * layer)
    assert held(plan, "student.train", "rented")["student"].weights == pytest.approx(2 * 13 * layer / 2, rel=1e-3)
    assert held(plan, "student.train", "rented")["student"].logits == 0


def test_default_budgets_shrink_to_fit():
    roomy, tight = plan_of("grpo_7b", "train.batch=1024"), compiled("grpo_7b", "train.batch=1024", "main.memory=54GiB")
    assert tight.diagnostics == []
    assert 3072 <= tight.plan.roles["rollout"].generation.cache_tokens < roomy.roles["rollout"].generation.cache_tokens


@pytest.mark.parametrize(
    "case",
    [
        ("ppo_async", "actor.parallel.tp=1", "actor.parallel.pp=1", "actor.parallel.vpp=1"),
        ("grpo_7b", "main.memory=32GiB"),
        (SUPERVISED, "main.memory=20GiB"),
    ],
    ids=["unsharded", "colocated", "needs many changes"],
)
def test_every_remedy_compiles_to_the_memory_that_it_names(case):
    result = compiled(*case)
    [diagnostic] = result.diagnostics
    assert diagnostic.code == "out-of-memory"

    usage = max(estimate_of(fill_budgets(result.draft)).devices, key=lambda each: each.fraction)
    found = remedies(result.draft, usage, result.legal)
    assert found
    for remedy in found:
        assert remedy.text in diagnostic.help
        mended = compiled(*case, *(f"{key}={value}" for key, value in remedy.settings.items()))
        assert not [each.message for each in mended.diagnostics if "memory" in each.code]
        assert mended.plan.roles[usage.largest_role].memory.peak_bytes == remedy.peak_bytes < 64 * GIB


def test_no_remedy_is_offered_where_none_fits():
    [diagnostic] = compiled(SUPERVISED, "main.memory=2GiB").diagnostics
    assert "more or larger devices" in diagnostic.help
