"""Whole runs with schedules, steps of the user's, references that follow, and what they log."""

import json
from collections import defaultdict
from statistics import fmean, pstdev

import pytest
import torch
from safetensors.torch import load_file

from distrl.runtime.errors import RunError
from distrl.runtime.weights.slices import TensorSlice
from distrl.runtime.weights.storage import Reader
from tests.support.runs import SPECS, assert_same_results, lines_of, plan_of
from tests.support.tiny_task import GRPO, ROLES

pytestmark = pytest.mark.slow

MINE = """
import torch
from distrl.runtime.batch import Batch

def parts(completion, answer):
    return {"score": sum(completion.encode()) % 5 * (answer != "2"), "long": len(completion), "why": f"<b>{answer}"}

def hinted(drawn, step):
    first = drawn["record"][0]
    return [int(drawn["id"][1]), first | {"prompt": f"hint {step}: " + first["prompt"]}]

def replayed(fresh, reward, state):
    fresh = fresh.with_columns({"reward": reward})
    earlier, state["earlier"] = state.get("earlier", fresh.index([])), fresh.index(range(2))
    return Batch.concat([earlier, fresh.index(range(3))])

def contrast(log_probs, reward):
    likelihoods = torch.stack([row.mean() for row in log_probs]).log_softmax(0)
    return -(reward.softmax(0) * likelihoods).sum(), {"top": likelihoods.max().exp()}

class Own:
    def draw(self, drawn):
        return drawn.index([2, 0])

    def score(self, samples, step):
        return Batch({"reward": (samples["trained"] + samples["id"] + samples["sample"] % 3 * step).float()})
"""
CURRICULUM = f"""
pipeline {{
  prompts = custom_step("{SPECS}/recipes/curriculum.py:draw", returns = prompts, uniform = questions)
  samples = rollout.generate(prompts, n = 3, temperature = 1 + step / 10)
  reward = judge.score(samples)
  custom_step("{SPECS}/recipes/curriculum.py:record", reward = reward)
  actor.train(samples, loss = ppo_clip(grpo(reward)))
  rollout.sync(actor, lag = 1)
}}
"""


@pytest.fixture
def mine(task):
    (task.parent / "mine.py").write_text(MINE)
    return f"judge.function={task.parent / 'mine.py'}:parts"


def pipeline(body, more=""):
    return f"{ROLES}{more}\npipeline {{\n{body}\nrollout.sync(actor)\n}}"


def test_what_a_run_logs_explains_its_rewards(run, task, mine, tmp_path):
    body = """
    samples = rollout.generate(questions, n = 3, max_new_tokens = 9, top_k = 50, top_p = ramp(0.9, 1))
    given = judge.score(samples)
    reward = given - ramp(0, 0.2, end = 2) * given.long * (samples.answer != 2)
    kept = informative(samples, reward)
    actor.train(kept, loss = ppo_clip(grpo(rewards_of(kept), std = false), high = 0.1 * step) - 0.5 / step * entropy())
    when step == 1 or step == steps and not step < 2 { report(short = step * 2) }
    """
    lines = run(task, mine, "questions.batch=8", "tiny_grpo.log.samples=all", text=pipeline(body), out=tmp_path)
    assert [line.get("short") for line in lines] == [2, None, 6]
    for step, line in enumerate(lines, 1):
        scheduled = {"rollout/top_p": 0.85 + step / 20, "reward/coefficient": 0.2 * (step > 1)}
        scheduled |= {"actor/ppo_clip_high": step / 10, "actor/entropy_weight": -0.5 / step}
        assert {key: line[key] for key in scheduled} == pytest.approx(scheduled)
        rows = [row for row in lines_of(tmp_path, "samples.jsonl") if row["step"] == step]
        assert [(row["group"], row["sample"]) for row in rows] == [(number // 3, number) for number in range(24)]
        totals = [it["reward"] - line["reward/coefficient"] * it["parts"]["long"] * (it["id"] != 2) for it in rows]
        spread = [line[f"reward/{key}"] for key in ("mean", "std", "min", "max")]
        assert spread == pytest.approx([fmean(totals), pstdev(totals), min(totals), max(totals)], abs=1e-5)
        assert line["rollout/longest"] == max(row["length"] for row in rows) == 9
        assert line["rollout/truncated"] == fmean(row["truncated"] for row in rows)
        for row, total in zip(rows, totals, strict=True):
            group = totals[3 * row["group"] : 3 * row["group"] + 3]
            assert row["advantage"] == (pytest.approx(total - fmean(group), abs=1e-5) if len(set(group)) > 1 else None)
            assert (row["extra"], row["origin"][-1]) == ({"why": f"<b>{row['id']}"}, str(row["id"] + 1))


def test_rows_that_were_chosen_by_one_value_are_trained_on_another(run, task, mine, tmp_path):
    body = """
    samples = rollout.generate(questions, n = 3)
    reward = judge.score(samples)
    kept = best(samples, by = -reward.long, k = 2)
    actor.train(kept, loss = ppo_clip(grpo(rewards_of(kept, reward), std = false)))
    """
    run(task, mine, "tiny_grpo.steps=1", "questions.batch=8", text=pipeline(body), out=tmp_path)
    rows = lines_of(tmp_path, "samples.jsonl")
    for first in range(0, 24, 3):
        a, b, longest = sorted(rows[first : first + 3], key=lambda row: row["parts"]["long"])
        assert (a["advantage"], longest["advantage"]) == ((a["reward"] - b["reward"]) / 2, None)


def test_no_single_value_of_rows_that_stay_on_a_pool_is_logged(run, task):
    body = "samples = rollout.generate(questions, n = 2)\nlevel = samples.answer\nreward = level + judge.score(samples)"
    body += "\nactor.train(samples, loss = ppo_clip(grpo(reward)))"
    (line,) = run(task, "questions.stays_on=main", "tiny_grpo.steps=1", text=pipeline(body))
    assert [key for key in line if key.startswith(("level/", "reward/"))] == ["reward/mean"]


def test_the_share_of_groups_without_signal(run, task, mine, tmp_path):
    lines = run(task, mine, "questions.batch=8", out=tmp_path)
    rewards = defaultdict(set)
    for row in lines_of(tmp_path, "samples.jsonl"):
        rewards[row["step"], row["group"]].add(row["reward"])
    for line in lines:
        assert 0 < line["actor/no_signal"] == fmean(len(rewards[line["step"], group]) == 1 for group in range(8))


def test_a_curriculum_resumes_with_the_same_draws(run, task, mine, tmp_path):
    def drawn(folder):
        return [(row["step"], row["id"], row["completion"]) for row in lines_of(tmp_path / folder, "samples.jsonl")]

    judged, text = f"judge.function={task.parent / 'rewards.py'}:letters", ROLES + CURRICULUM
    whole = run(task, judged, "tiny_grpo.steps=6", text=text, out=tmp_path / "whole")
    for steps in (2, 3, 6):
        parted = run(task, judged, f"tiny_grpo.steps={steps}", text=text, out=tmp_path / "parted")
    assert_same_results(parted, whole)
    assert drawn("parted") == drawn("whole")


@pytest.mark.devices(2)
@pytest.mark.long
def test_made_up_prompts_replayed_samples_and_a_groups_loss_on_any_layout(run, task, mine, tmp_path):
    body = """
    fresh = rollout.generate(custom_step("mine.py:hinted", returns = prompts, drawn = questions), n = 3)
    samples = custom_step("mine.py:replayed", returns = samples, fresh = fresh, reward = judge.score(fresh))
    reward = rewards_of(samples)
    loss = custom_loss("mine.py:contrast", per = group, reward = reward) + ppo_clip(grpo(reward))
    actor.train(samples, loss = loss, updates = 2)
    """
    two = "main.devices_per_node=2"
    lines = run(task, mine, two, "actor.micro_batch=1", text=pipeline(body), out=tmp_path)
    assert_same_results(run(task, mine, two, "actor.parallel.tp=2", text=pipeline(body)), lines)
    rows = lines_of(tmp_path, "samples.jsonl")
    assert [row["prompt"].startswith(f"hint {row['step']}") for row in rows] == [row["id"] is None for row in rows]
    assert [row["id"] is None for row in rows] == ([False] * 3 + [True] * 3) * 3
    # From the second step on, two rows come from older weights.
    assert lines[0]["actor/mismatch"] < 1e-5 < 1e-3 < lines[1]["actor/mismatch"]
    assert all(1 / 3 < line["actor/top"] < 1 for line in lines)


@pytest.mark.devices(2)
@pytest.mark.long
def test_a_workers_methods_give_prompts_and_rewards(run, task, mine, tmp_path):
    own = """role own: worker {
      class = "mine.py:Own", pool = main
      method draw { dispatch = rank_zero, returns = prompts }, method score { dispatch = split, returns = rewards }
    }"""
    body = """
    samples = rollout.generate(own.draw(questions), n = 3)
    reward = own.score(samples, step)
    actor.train(samples, loss = ppo_clip(grpo(reward, std = false)))
    shown = judge.score(samples)
    """
    lines = run(task, "main.devices_per_node=2", "questions.shuffle=false", text=pipeline(body, own), out=tmp_path)
    rows = [row for row in lines_of(tmp_path, "samples.jsonl") if row["step"] == 2]
    assert [row["id"] for row in rows] == [5, 5, 5, 3, 3, 3]
    assert lines[1]["reward/mean"] == pytest.approx(fmean(row["length"] + row["id"] + 2 for row in rows))


def stored(run_folder, step, role, name="model.layers.0.mlp.up_proj.weight"):
    reader = Reader(run_folder / f"checkpoints/step-{step:06d}" / role)
    config = json.loads((run_folder.parent / "config.json").read_text())
    values = torch.empty(config["intermediate_size"], config["hidden_size"])
    reader.read_into([(TensorSlice.whole(name, tuple(values.shape)), values)])
    return values


@pytest.mark.devices(2)
@pytest.mark.parametrize("placed", ["anchor.parallel.tp=2", "anchor.pool=main[1:2]"])
@pytest.mark.long
def test_a_reference_follows_as_an_average_that_16_bits_do_not_round_away(run, task, tmp_path, placed):
    (tmp_path / "config.json").write_text((task.parent / "model/config.json").read_text())
    text = ROLES + GRPO.replace("rollout.sync(actor)", "rollout.sync(actor)\nanchor.sync(actor, mix = 0.01 * step)")
    settings = ["main.devices_per_node=2", placed, "tiny.dtype=bf16", "tiny_grpo.checkpoint.every=1"]
    settings += ["tiny_grpo.checkpoint.keep=all"]
    for steps in (1, 3):
        run(task, *settings, f"tiny_grpo.steps={steps}", text=text, out=tmp_path / "run")
    first = average = (
        load_file(task.parent / "model/model.safetensors")["model.layers.0.mlp.up_proj.weight"].bfloat16().float()
    )
    for step in (1, 2, 3):
        average = average + 0.01 * step * (stored(tmp_path / "run", step, "actor").bfloat16().float() - average)
    assert (stored(tmp_path / "run", 3, "anchor") - average).norm() < 0.01 * (average - first).norm()
    with pytest.raises(RunError, match="`anchor` has synced, and would go back to its source"):
        run(task, *settings, out=tmp_path / "run")


@pytest.mark.parametrize("family", [(), ("tiny.family=transformers",)])
def test_under_lora_the_reference_is_the_policy_without_its_adapters(run, task, family):
    settings = ("actor.lora.rank=2", "actor.optimizer.lr=0.03", *family)
    assert "anchor" not in plan_of(task, *settings).roles
    lines = run(task, *settings)
    # A sync after the last step gives the reference weights of its own.
    apart = ROLES + GRPO.replace("rollout.sync(actor)", "rollout.sync(actor)\nwhen step == 3 { anchor.sync(actor) }")
    synced = run(task, *settings, "tiny_grpo.steps=4", text=apart.replace(", updates = 2", ""))
    assert synced[3]["actor/kl"] < 1e-8 < 1e-4 < synced[2]["actor/kl"]
    assert_same_results(run(task, *settings, text=apart), lines)


@pytest.mark.devices(1.5)  # a failure ends the warm processes
def test_a_missing_column_stops_the_run_before_it_starts(run, task):
    body = "samples = rollout.generate(questions, n = 2)\nactor.train(samples, loss = entropy(where = samples.level))"
    with pytest.raises(RunError, match="row 1: the pipeline computes with the column `level`, which has no value"):
        run(task, text=pipeline(body))
