from dataclasses import replace
from itertools import product

import pytest

from distrl.compiler.estimate.annotate import estimate_of
from distrl.compiler.layout.legality import even_split, legal_layouts
from distrl.compiler.search.placements import fewest_nodes, placements
from distrl.compiler.search.ranking import rank
from tests.compiler.estimate.published import A100_RUNS, spec_of
from tests.compiler.estimate.specs import SUPERVISED, compiled, plan_of

SIZES = [f"r.parallel.{size}=auto" for size in ("tp", "pp", "vpp")]
DPO = """
import "models.dsl"
experiment dpo { steps = 10 }
pool main { devices_per_node = 8, device = h100, memory = 48GiB }
data liked: pairs { path = "pairs.jsonl", batch = 64, max_tokens = 1024 }
role r: policy {
  model = llama8b, pool = main, micro_batch = 1, optimizer { lr = 1e-5 }
  parallel { tp = auto, pp = auto }, recompute = auto, distributed_optimizer = true
}
role anchor: reference { model = llama8b, pool = main, micro_batch = 1, parallel { tp = auto }, park = auto }
pipeline { r.train(liked, loss = dpo(anchor.log_probs(liked))) }
"""
SAMPLING = """
import "models.dsl"
experiment sampling { steps = 10 }
pool sample { devices_per_node = 2, device = h100 }
data questions: prompts { path = "questions.jsonl", batch = 64, max_tokens = 1024 }
role rollout: generator { model = qwen7b, pool = sample, parallel { tp = 2 }, max_new_tokens = 1024 }
role judge: reward { rule = exact_match }
pipeline { report(accuracy = judge.score(rollout.generate(questions))) }
"""


@pytest.mark.parametrize("run", A100_RUNS[::3] + A100_RUNS[-1:], ids=lambda run: run.name)
def test_auto_is_no_worse_than_a_published_layout(run):
    chosen = plan_of(spec_of(run), *SIZES, "r.micro_batch=auto").estimate
    assert chosen.step_seconds <= plan_of(spec_of(run)).estimate.step_seconds
    assert chosen.devices[0].fraction <= 0.8


@pytest.mark.parametrize("gib", [36, 44, 60, 200])
def test_auto_finds_what_trying_every_joint_choice_finds(gib):
    result = compiled(DPO, f"main.memory={gib}GiB")
    draft, architecture = result.draft, result.draft.models["llama8b"].architecture
    policy, anchor = draft.roles["r"], draft.roles["anchor"]
    times = []
    for own, recompute, frozen, park in product(
        legal_layouts(architecture, 8, {"vpp": 1, "cp": 1}),
        ["none", "selective", "full"],
        legal_layouts(architecture, 8, {"pp": 1, "cp": 1}),
        [(), ("weights",)],
    ):
        training = replace(policy.training, recompute=recompute)
        roles = {
            "r": replace(policy, parallel=own, layers=even_split(32, own), training=training),
            "anchor": replace(anchor, parallel=frozen, layers=(32,), park=park),
        }
        estimate = estimate_of(replace(draft, roles=roles))
        if estimate.devices[0].fraction <= 0.8:
            times.append(estimate.step_seconds)
    assert result.plan.estimate.step_seconds == pytest.approx(min(times))


def test_auto_saves_memory_only_when_it_must():
    keys = "r.recompute=auto", "r.offload=auto", "r.park=auto", "r.distributed_optimizer=true"
    roomy = plan_of(SUPERVISED, *keys, "main.memory=200GiB").roles["r"]
    assert (roomy.training.recompute, roomy.training.offload, roomy.park) == ("none", (), ())
    tight = plan_of(SUPERVISED, *keys, "main.memory=75GiB").roles["r"].training
    assert tight.recompute == "full" or tight.offload


@pytest.mark.parametrize("gib", [24, 28, 32])
def test_auto_leaves_room_for_a_sync_which_wakes_two_roles(gib):
    keys = ["actor.park", "actor.recompute", "actor.parallel.tp", "anchor.park", "rollout.park", "rollout.parallel.tp"]
    plan = plan_of("grpo_7b", f"main.memory={gib}GiB", *(f"{key}=auto" for key in keys))
    assert plan.estimate.devices[0].fraction <= 0.8


def test_when_nothing_fits_the_error_shows_the_leanest_choice():
    [diagnostic] = compiled(SUPERVISED, *SIZES, "main.memory=8GiB").diagnostics
    assert diagnostic.code == "out-of-memory"
    assert "weights 1.9 GiB" in diagnostic.notes[0]


def test_each_ranked_choice_compiles_to_its_own_estimate():
    result = compiled(DPO)
    choices = rank(result.draft, result.open_keys, result.legal, 4).choices
    assert len({str(choice.settings) for choice in choices}) == 4
    times = [plan_of(DPO, *map("=".join, each.settings.items())).estimate.step_seconds for each in choices]
    assert times == sorted(times) == [choice.estimate.step_seconds for choice in choices]
    assert times[0] == result.plan.estimate.step_seconds


def test_one_node_fewer_than_the_fewest_does_not_fit():
    sizes = *SIZES, "main.devices_per_node=2", "main.memory=32GiB"
    result = compiled(SUPERVISED, *sizes, "main.nodes=16")
    nodes, _ = fewest_nodes(result.draft, result.open_keys, result.legal, "main")
    for count in range(1, nodes + 1):
        codes = [each.code for each in compiled(SUPERVISED, *sizes, f"main.nodes={count}").diagnostics]
        assert any("memory" in code for code in codes) == (count < nodes)


def test_each_placement_compiles_to_its_own_estimate():
    result = compiled(DPO, "main.memory=80GiB")
    found = placements(result.draft, result.open_keys, result.legal)
    assert [each.colocated for each in found] == [True, False]
    for placement in found:
        pools = [f"{name}.pool=main[{part.start}:{part.stop}]" for name, [part] in placement.devices.items()]
        plan = plan_of(DPO, "main.memory=80GiB", *pools)
        assert plan.estimate.step_seconds == placement.choice.estimate.step_seconds


@pytest.mark.parametrize(("gib", "share"), [(9.8, 0.9), (9.0, 0.95)])
def test_a_generator_whose_weights_fill_most_of_its_device_still_decodes_many_rows_at_once(gib, share):
    result = compiled(SAMPLING, f"sample.memory={gib}GiB")
    (usage,) = (each for each in result.plan.estimate.devices if each.pool == "sample")
    assert [each.code for each in result.diagnostics] == ["tight-memory"]
    assert 0.8 < usage.fraction < share
    assert result.plan.roles["rollout"].generation.cache_tokens >= 8 * 2048


def test_a_cache_stays_under_80_percent_where_more_would_gain_little():
    assert compiled(SAMPLING, "sample.memory=20GiB").diagnostics == []
