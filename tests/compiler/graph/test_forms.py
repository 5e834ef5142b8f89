"""Schedules, conditions, fields, masks and steps of the user's: what they lower to, and their mistakes."""

import pytest

from distrl.compiler.plan.file import plan_from_json, plan_to_json
from distrl.compiler.plan.guards import first_step, steps_with_any
from distrl.compiler.plan.residency import homes_of_calls
from distrl.compiler.plan.schedules import at_step
from distrl.dsl.formatter import formatted
from distrl.dsl.source import Source
from tests.compiler.support import RL, SPECS, codes, compiled, pipeline, planned

ANCHOR = "+role anchor: reference { model = tiny, pool = main }"
PARTS = ("rewards.py:first_number_matches", "recipes/rewards.py:right_and_short")
DRAW = 'custom_step("recipes/curriculum.py:draw", returns = prompts'
GROUPS = 'custom_loss("recipes/simpo.py:simpo", beta = 1, gamma = 1, per = group)'
KL = "(actor.log_probs(samples) - actor.log_probs(samples))"


def training(plan):
    return next(call for call in plan.calls if call.op == "train")


@pytest.mark.parametrize("recipe", sorted((SPECS / "recipes").glob("*.dsl")), ids=lambda path: path.stem)
def test_a_recipe_is_clean_and_its_plan_survives_its_file(recipe):
    text = recipe.read_text()
    assert formatted(Source("", text)) == text
    if recipe.stem != "common":
        result = compiled(text, folder=recipe.parent)
        assert not result.diagnostics
        assert plan_from_json(plan_to_json(result.plan)) == result.plan


@pytest.mark.parametrize(
    "condition",
    [
        "step < 3 or step > 9",
        "step > 2 and step <= steps - 5 or step == 11",
        "not (step > 2 and (step < 6 or 2 * step == 18))",
        "(step == 1 or step == 4) and (step == 4 or step > min(7, 3 + 2))",
        "1 > 2 or step >= steps / 2",
    ],
)
def test_a_condition_holds_where_python_says(condition):
    body = f"samples = rollout.generate(questions)\nwhen {condition} {{ actor.train(samples, loss = entropy()) }}"
    plan = planned(RL, pipeline(body))
    expected = [step for step in range(1, 13) if eval(condition, {"step": step, "steps": 12})]
    call = training(plan_from_json(plan_to_json(plan)))
    assert [step for step in range(1, 13) if call.runs_at(step)] == expected
    assert (first_step(call.guards), steps_with_any([call.guards], 12)) == (expected[0], len(expected))


def test_schedules_give_each_step_its_numbers():
    loss = "ramp(1, 3, start = 2, end = 4) * (2 * ppo_clip(grpo(reward), high = step / 10) - entropy() / step)"
    plan = planned(
        RL, ("ppo_clip(grpo(reward))", f"{loss}, updates = 2"), ("n = 4", "n = 4, temperature = ramp(2, 0.9)")
    )
    for step, factor in ((1, 1), (3, 2), (12, 3)):
        now = {call.id: at_step(call, step, 12) for call in plan.calls}
        clip, bonus = now["actor.train"].loss
        assert (clip.weight, clip.settings["high"], bonus.weight) == pytest.approx(
            (2 * factor, step / 10, -factor / step)
        )
        heats = [now[id].temperature for id in ("rollout.generate", "actor.train", "actor.train.old_log_probs")]
        assert heats == pytest.approx([2.1 - step / 10] * 3)


def test_the_words_of_the_operators_are_not_reserved():
    body = "and = rollout.generate(questions, n = 2)\nnot = judge.score(and)\nor = not - and.length\nstep = grpo(or)"
    assert codes(RL, pipeline(f"{body}\nactor.train(and, loss = ppo_clip(step))\nrollout.sync(actor)")) == []


def test_steps_that_share_a_state_stay_on_the_site_together_and_see_refills():
    body = f"""
    samples = rollout.generate({DRAW}, uniform = questions), n = 4)
    reward = judge.score(samples)
    custom_step("recipes/curriculum.py:record", reward = reward > 0)
    custom_step("recipes/curriculum.py:record", reward = 1, ids = 1)
    kept = informative(samples, reward, refill = 2)
    actor.train(kept, loss = ppo_clip(grpo(rewards_of(kept))))
    """
    plan = planned(RL, pipeline(body), "questions.stays_on=main")
    assert homes_of_calls(plan.calls, {"questions": "main"})["record#2"] == "main"
    assert next(call for call in plan.calls if call.op == "filter").redo[-3:] == ("judge.score", "combine", "record")


def test_a_longer_validation_and_a_whole_group_count_in_memory():
    def peak(*changes):
        return planned(RL, "actor.micro_batch=1", *changes).estimate.devices[0].peak.total

    assert peak(("n = 4", "n = 4, max_new_tokens = 90")) > peak() < peak(("ppo_clip(grpo(reward))", GROUPS))


@pytest.mark.parametrize(
    ("code", "said", "changes"),
    [
        ("bad-schedule", "is 1.1 in step 11, and must be at most 1", [("(reward))", "(reward), low = step / 10)")]),
        (
            "bad-schedule",
            "is not a finite number in step 5",
            [("grpo(reward)", "grpo(reward * (1 / (step - 5)))")],
        ),
        ("bad-schedule", "is 0 in step 12, and must be above 0", [("n = 4", "n = 4, temperature = ramp(1, 0)")]),
        ("bad-argument", "goes from step 5 to step 2", [("n = 4", "n = 4, temperature = ramp(1, 2, 5, 2)")]),
        ("wrong-type", "`step` is a schedule", [("n = 4", "n = step")]),
        (
            "bad-condition",
            "cannot use `steps`",
            [("steps = 12", "passes = 1"), ("rollout.sync(actor)", "when step < steps { }")],
        ),
        ("bad-condition", "cannot test `reward > 0`", [("rollout.sync(actor)", "when reward > 0 { }")]),
        (
            "bad-condition",
            "more than 32 alternatives",
            [("rollout.sync(actor)", f"when {' and '.join(['(step < 2 or step > 3)'] * 6)} {{ }}")],
        ),
        ("syntax", "", [("grpo(reward)", "grpo(0 < reward < 1)")]),
        ("bad-operands", "needs one kind", [("grpo(reward)", f"grpo(reward - {KL} > 0)")]),
        ("bad-operands", "samples and the constant", [("grpo(reward)", "grpo(reward * (samples > 1))")]),
        ("wrong-type", "is token_values", [("grpo(reward)", "grpo(reward * actor.entropy(samples))")]),
        ("wrong-type", "has a number for the whole row", [("grpo(reward)", "grpo(reward - mean(reward))")]),
        ("other-rows", "other rows", [("grpo(reward)", "grpo(reward * questions.level)")]),
        (
            "other-rows",
            "other rows",
            [
                (
                    "train(samples, loss = ppo_clip(grpo(reward))",
                    "train(best(samples, by = reward), loss = entropy(where = reward)",
                )
            ],
        ),
        ("unknown-field", "returns no part `shot`", [PARTS, ("grpo(reward)", "grpo(reward.shot)")]),
        (
            "unknown-field",
            "only the rewards that one function gave",
            [("= judge.score(samples)", "= 2 * judge.score(samples)"), ("grpo(reward)", "grpo(reward.short)")],
        ),
        ("unknown-field", "only a side of a pair", [("grpo(reward)", "grpo(samples.chosen)")]),
        ("unknown-field", "`rollout` is a role", [("rollout.sync(actor)", "rollout.sync")]),
        ("no-baseline", "each group has one left", [("grpo(reward)", "grpo(rewards_of(best(samples, by = reward)))")]),
        ("bad-operands", "once to each row, or to each token", [("grpo(reward)", f"grpo({KL} - 0.5)")]),
        (
            "wrong-type",
            "no rewards",
            [("grpo(reward)", "grpo(rewards_of(best(samples, by = -samples.length, k = 2)))")],
        ),
        (
            "bad-argument",
            "never saw",
            [("grpo(reward)", "grpo(rewards_of(informative(samples, reward, 1), 2 * reward))")],
        ),
        ("unknown-argument", "each term of the loss", [("grpo(reward))", "grpo(reward)), where = reward")]),
        ("bad-arithmetic", "has no value", [("grpo(reward)", "grpo(reward * log(0))")]),
        ("no-baseline", "top_k = 1", [("n = 4", "n = 4, top_k = 1")]),
        ("bad-argument", "would keep all 4", [("train(samples", "train(best(samples, by = reward, k = 4)")]),
        ("past-context", "do not fit", [("n = 4", "n = 4, max_new_tokens = 100")]),
        ("wrong-loss", "`per = pair` needs pairs", [("ppo_clip(grpo(reward))", GROUPS.replace("group", "pair"))]),
        ("too-many-updates", "need a group each", [("ppo_clip(grpo(reward))", f"{GROUPS}, updates = 9")]),
        ("small-budget", "one group can have 192", [("ppo_clip(grpo(reward))", GROUPS), "actor.micro_tokens=64"]),
        ("python-arguments", "has no parameter `ids`", [("generate(questions", f"generate({DRAW}, ids = questions)")]),
        ("bad-step", "given no prompts", [("rollout.sync(actor)", f"rollout.generate({DRAW}, uniform = reward))")]),
        ("bad-argument", "takes no `lag`", [ANCHOR, ("rollout.sync(actor)", "anchor.sync(actor, lag = 1)")]),
        ("bad-argument", "takes its policy's weights whole", [("sync(actor)", "sync(actor, mix = 0.5)")]),
    ],
)
def test_a_mistake_gets_one_error_that_says_what_it_is(code, said, changes):
    (error,) = (each for each in compiled(RL, *changes).diagnostics if each.severity == "error")
    assert error.code == code
    assert said in error.message or said in error.help
