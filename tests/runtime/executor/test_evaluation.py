"""`evaluate` blocks, mixtures, judges and earlier runs as sources, in whole runs."""

import json
import shutil
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import pytest
import torch
import transformers
from safetensors.torch import load_file

from distrl.compiler.driver import compile_loaded
from distrl.compiler.evaluated import for_evaluation
from distrl.compiler.plan.runs import checkpoints_of, chosen_checkpoint
from distrl.dsl.load import load_text
from distrl.dsl.values import quoted
from distrl.runtime.checkpoint.manifest import read_checkpoint
from distrl.runtime.errors import RunError
from distrl.runtime.executor.earlier_runs import export_role
from distrl.runtime.executor.observer import Observer
from distrl.runtime.weights.slices import TensorSlice
from distrl.runtime.weights.storage import Reader
from tests.support.runs import assert_same_results, lines_of
from tests.support.tiny_task import ROLES

pytestmark = pytest.mark.slow

STEP = """
  samples = rollout.generate(questions, n = 3)
  actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
  rollout.sync(actor, lag = lag)
"""
EVALUATED = f"""{ROLES}
param lag = 0
data holdout: prompts {{ path = "questions.jsonl", batch = 3, max_tokens = 32 }}
role vowel: reward {{ function = "marks.py:vowel" }}
pipeline {{
  evaluate every 2 {{
    samples = rollout.generate(holdout, n = 5)
    reward = vowel.score(samples)
    report(mean = reward, passed = pass_at(reward, k = 2), voted = majority(reward))
  }}
  {STEP}
}}
"""
MARKS = """
def vowel(completion):
    answer = str(sum(completion.encode()) % 3)
    return {"score": float(answer == "1"), "answer": answer}

def by_tests(completion, tests):
    return 10.0 + len(tests)
"""
TUNED = """
experiment tuned { steps = 4, checkpoint { keep = 1, keep_best = "held_out" } }
model tiny { source = "model" }
pool main { device = cpu }
data pairs_train: pairs { path = "pairs.jsonl", batch = 4, max_tokens = 32 }
data pairs_test: pairs {
  batch = 2, max_tokens = 32
  source same { path = "pairs.jsonl" }
  source swapped { path = "pairs.jsonl", columns { chosen = "rejected", rejected = "chosen" } }
}
data texts: examples { path = "pairs.jsonl", batch = 1, max_tokens = 32, columns { completion = "rejected" } }
role actor: policy { model = tiny, pool = main, optimizer { lr = 3e-3 } }
role anchor: reference { model = tiny, pool = main }
pipeline {
  actor.train(pairs_train, loss = dpo(anchor.log_probs(pairs_train)))
  evaluate every 1 {
    report(held_out = actor.loss(texts, cross_entropy()))
    report(preference = actor.loss(pairs_test, dpo(anchor.log_probs(pairs_test), beta = 0.5)))
  }
}
"""
PAIRS = [{"prompt": f"{n}:", "chosen": "ab" * (1 + n % 3), "rejected": "q" * (2 + n % 4)} for n in range(7)]


@pytest.fixture(scope="module")
def spec(task):
    (task.parent / "marks.py").write_text(MARKS)
    (task.parent / "pairs.jsonl").write_text("".join(json.dumps(it) + "\n" for it in PAIRS))
    return task


@pytest.fixture(scope="module")
def evaluate(session, spec, tmp_path_factory):
    """As `distrl eval` does."""

    def evaluate(text, source):
        plan = compile_loaded(for_evaluation(load_text(text, (), spec), quoted(str(source), spec.parent), False)).plan
        return session.run(
            replace(plan, experiment=replace(plan.experiment, steps=0)), tmp_path_factory.mktemp("eval")
        ).metrics

    return evaluate


def exported(folder, out, **options):
    export_role(read_checkpoint(chosen_checkpoint(folder)), "actor", out, **options)
    return out


def test_every_row_is_scored_once_before_between_and_after_and_the_figures_are_the_textbooks(run, spec, tmp_path):
    lines = run(spec, text=EVALUATED, out=tmp_path)
    assert [line["step"] for line in lines] == [0, 1, 2, 3]
    assert [line["step"] for line in lines if "mean" in line] == [0, 2, 3]
    for line in (line for line in lines if "mean" in line):
        groups = defaultdict(list)
        for sample in lines_of(tmp_path, "samples.jsonl"):
            if (sample["step"], sample["data"]) == (line["step"], "holdout"):
                groups[sample["id"]].append((sample["reward"], sample["extra"]["answer"]))
        assert {id: len(group) for id, group in groups.items()} == dict.fromkeys(range(8), 5)
        passes = [fmean(a[0] or b[0] for a, b in combinations(group, 2)) for group in groups.values()]
        votes = [Counter(group).most_common() for group in groups.values()]
        voted = [fmean(reward for (reward, _), count in each if count == each[0][1]) for each in votes]
        mean = fmean(reward for group in groups.values() for reward, _ in group)
        assert (line["mean"], line["passed"], line["voted"]) == pytest.approx((mean, fmean(passes), fmean(voted)))
        assert 0 < mean < fmean(passes) < 1
    assert_same_results(run(spec, "holdout.batch=5", text=EVALUATED), lines)


@pytest.mark.parametrize("lag", [1, 2])
def test_with_a_lag_it_scores_the_latest_weights_and_changes_no_training(run, evaluate, spec, tmp_path, lag):
    settings = f"lag={lag}", "tiny_grpo.steps=4", "actor.optimizer.lr=0.02"
    lines = run(spec, *settings, text=EVALUATED, out=tmp_path)
    plain = run(spec, *settings, text=f"{ROLES}param lag = 0\npipeline {{{STEP}}}")
    assert_same_results([{key: line[key] for key in plain[0]} for line in lines[1:]], plain)
    alone = evaluate(EVALUATED, tmp_path)
    for key in ("mean", "passed", "voted", "mean/entropy"):
        assert alone[key] == pytest.approx(lines[-1][key], rel=1e-4)


def test_held_out_losses_the_best_checkpoint_and_the_next_stage(run, evaluate, spec, tmp_path):
    first = tmp_path / "first"
    run(spec, "tuned.steps=2", text=TUNED, out=first)
    lines = run(spec, text=TUNED, out=first)
    best = min(lines[1:], key=lambda line: line["held_out"])
    assert best["step"] < 4, "the test needs a best step that is not the last"
    assert (list(checkpoints_of(first)), chosen_checkpoint(first).name) == (
        [best["step"], 4],
        f"step-{best['step']:06}",
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(spec.parent / "model")
    base, tuned = map(
        transformers.AutoModelForCausalLM.from_pretrained, (spec.parent / "model", exported(first, tmp_path / "m"))
    )

    def log_probs(model, row, side):
        tokens = torch.tensor([tokenizer(row["prompt"] + row[side] + "</s>").input_ids])
        found = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
        return found[len(tokenizer(row["prompt"]).input_ids) - 1 :, 0].detach()

    gains = [
        [(log_probs(tuned, row, it) - log_probs(base, row, it)).sum() for it in ("chosen", "rejected")] for row in PAIRS
    ]
    margins = torch.tensor([0.5 * (chosen - rejected) for chosen, rejected in gains])
    same, swapped = (float(-torch.nn.functional.logsigmoid(sign * margins).mean()) for sign in (1, -1))
    expected = {
        "held_out": float(-torch.cat([log_probs(tuned, row, "rejected") for row in PAIRS]).mean()),
        "preference": (same + swapped) / 2,
        "preference/same": same,
        "preference/swapped": swapped,
        "preference/same/accuracy": float((margins > 0).float().mean()),
    }
    for figures in (best, evaluate(TUNED, first)):
        assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-4)

    by_export = run(spec, f"tiny.source={tmp_path / 'm'}", text=TUNED)
    run(spec, f"tiny.source={first}", "tuned.steps=2", text=TUNED, out=tmp_path / "second")
    run(spec, "tuned.steps=6", "tuned.checkpoint.keep_best=preference/same", text=TUNED, out=first)
    assert_same_results(run(spec, f"tiny.source={first}", text=TUNED, out=tmp_path / "second"), by_export)
    shutil.rmtree(first)
    assert (exported((tmp_path / "second").rename(tmp_path / "moved"), tmp_path / "n") / "tokenizer.json").exists()


def test_a_figure_that_is_measured_anew_starts_a_new_ranking_and_the_earlier_best_stays(run, spec, tmp_path):
    warnings = []
    observer = type("Warned", (Observer,), {"warn": staticmethod(warnings.append)})()
    lines = run(spec, "tuned.steps=2", text=TUNED, out=tmp_path, observer=observer)
    assert lines[0]["held_out"] < lines[1]["held_out"] < lines[2]["held_out"]
    assert warnings == ["no step has a better `held_out` than the model had before training"]
    rescaled = TUNED.replace("(texts, cross_entropy())", "(texts, 0.1 * cross_entropy())")
    run(spec, text=rescaled, out=tmp_path, observer=observer)
    assert (list(checkpoints_of(tmp_path)), chosen_checkpoint(tmp_path).name) == ([1, 3, 4], "step-000003")
    assert "is not measured as before" in warnings[1]


@pytest.mark.parametrize("lag", [0, 1])
def test_an_evaluation_that_fails_loses_no_checkpoint(run, spec, tmp_path, lag):
    (spec.parent / "late.py").write_text(
        "def fails(completions, trainer_state, **_):\n"
        "    assert trainer_state.global_step < 2, 'no verdict'\n"
        "    return [0.5] * len(completions)\n"
    )
    text = EVALUATED.replace("marks.py:vowel", "late.py:fails").replace(", voted = majority(reward)", "")
    with pytest.raises(RunError, match="no verdict"):
        run(spec, f"lag={lag}", text=text, out=tmp_path)
    assert [(line["step"], "mean" in line) for line in lines_of(tmp_path)] == [
        (0, True),
        (1, False),
        (2, True),
        (3, False),
    ]
    read_checkpoint(checkpoints_of(tmp_path)[3]).verify()


MIXED = (
    ROLES.replace(
        'path = "questions.jsonl", batch = 3, max_tokens = 32',
        """
  batch = 4, max_tokens = 32
  source sums { path = "questions.jsonl", weight = 3, rewards = [judge, grader] }
  source code { path = "code.csv", weight = 1, columns { prompt = "task" }, rewards = [tester, jury] }
""",
    )
    + """
model classifier { source = "classifier" }
model teacher { source = "referee" }
role tester: reward { function = "marks.py:by_tests" }
role grader: reward { model = classifier, pool = main }
role referee: generator { model = teacher, pool = main, max_new_tokens = 8, temperature = 0 }
role jury: reward { judge = referee, rubric = "{tests}? {completion}", fallback = -1, args { pattern = "([0-9])" } }
pipeline {
  samples = rollout.generate(questions, n = 2)
  opinion = jury.score(samples)
  reward = judge.score(samples) + tester.score(samples) + 0 * (grader.score(samples) + opinion)
  actor.train(samples, loss = ppo_clip(grpo(reward)))
  rollout.sync(actor)
}
"""
)


@pytest.mark.devices(2)
def test_a_mixture_has_its_own_rewards_and_one_order_under_any_layout_and_resume(run, spec, tmp_path):
    (spec.parent / "code.csv").write_text("Task;Tests\r\nsort;abc\r\nadd;abc\r\n")
    counting = transformers.AutoModelForCausalLM.from_pretrained(
        shutil.copytree(spec.parent / "teacher", folder := spec.parent / "referee")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    counting.lm_head.weight.data[tokenizer("0123456789").input_ids[1:]] *= 3
    counting.save_pretrained(folder)
    two = ("main.devices_per_node=2",)
    lines = run(spec, *two, text=MIXED, out=tmp_path / "a")
    assert all(line["reward/code"] == 13 > 3 > line["reward/sums"] for line in lines)
    samples = lines_of(tmp_path / "a", "samples.jsonl")
    scored = Counter((it["role"], "code.csv" in it["origin"]) for it in samples if it["reward"] is not None)
    assert scored == {("judge", False): 18, ("grader", False): 18, ("tester", True): 6, ("jury", True): 6}

    for sample in (it for it in samples if it["role"] == "jury" and it["reward"] is not None):
        asked = tokenizer(f"abc? {sample['completion']}", return_tensors="pt").input_ids
        said = counting.generate(asked, max_new_tokens=8, do_sample=False, eos_token_id=tokenizer.eos_token_id)
        digits = [
            it for it in tokenizer.decode(said[0, asked.shape[1] :], skip_special_tokens=True) if it in "0123456789"
        ]
        assert sample["reward"] == (int(digits[-1]) if digits else -1)
    assert any(it["role"] == "jury" and "extra" in it for it in samples), "the test needs a verdict that can be read"

    run(spec, *two, "actor.parallel.tp=2", "tiny_grpo.steps=1", text=MIXED, out=tmp_path / "b")
    assert_same_results(run(spec, *two, "rollout.parallel.tp=2", text=MIXED, out=tmp_path / "b"), lines)


@pytest.mark.devices(2)
@pytest.mark.parametrize("setting", ["actor.parallel.tp=2", "tiny.family=transformers"])
def test_lora_trains_its_targets_alone_and_peft_loads_them(run, spec, tmp_path, setting):
    import peft

    lora = "actor.lora.rank=2", 'actor.lora.targets=["q_proj", "v_proj", "mlp.up_proj"]'
    lines = run(spec, *lora, setting, "main.devices_per_node=2", "actor.optimizer.lr=0.01", out=tmp_path / "run")
    assert all(line["actor/mismatch"] < 1e-5 < line["actor/grad_norm"] for line in lines)
    base, merged = load_file(spec.parent / "model/model.safetensors"), exported(tmp_path / "run", tmp_path / "whole")
    changed = {name for name, it in load_file(merged / "model.safetensors").items() if not it.equal(base[name])}
    assert {name.split(".")[-2] for name in changed} == {"q_proj", "v_proj", "up_proj"}
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(exported(tmp_path / "run", tmp_path / "a", adapter=True))
    tokens = torch.arange(9)[None]
    torch.testing.assert_close(
        adapted(tokens).logits, transformers.AutoModelForCausalLM.from_pretrained(merged)(tokens).logits
    )
    if "transformers" not in setting:  # the other rows of its fused adapters are stored, and must be zero
        stored = Reader(chosen_checkpoint(tmp_path / "run") / "actor")
        for name, is_target in (("k_proj", False), ("v_proj", True)):
            matrix = torch.ones(len(base[f"model.layers.0.self_attn.{name}.weight"]), 2)
            stored.read_into(
                [(TensorSlice.whole(f"model.layers.0.self_attn.{name}.lora_B.weight", tuple(matrix.shape)), matrix)]
            )
            assert bool(matrix.any()) == is_target
