"""`evaluate`, mixtures, judges and their keys, as the compiler sees them."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from distrl.cli.app import build_app
from distrl.cli.compiling import compile_counted
from distrl.compiler.driver import compile_spec
from distrl.compiler.evaluated import for_evaluation
from distrl.compiler.examples import REINFORCED
from distrl.compiler.plan.calls import Generate, Sync
from distrl.compiler.plan.file import plan_from_json, plan_to_json
from distrl.dsl.formatter import formatted
from distrl.dsl.load import load_text
from distrl.dsl.source import Source
from distrl.dsl.values import quoted

SYNC = "  rollout.sync(actor)\n"
SCORED = "judge.score(rollout.generate(questions, n = 2))"
EVALUATED = REINFORCED.replace(SYNC, f"{SYNC}  evaluate every 5 {{ report(accuracy = {SCORED}) }}\n")
MIXED = REINFORCED.replace('path = "questions.jsonl",', 'source a { path = "a.csv" }, source b { path = "b/*" },')


def compiled(tmp_path, text, *overrides):
    return compile_spec(tmp_path / "spec.dsl", overrides, text=text)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("evaluate { actor.train(rollout.generate(questions), loss = cross_entropy()) }", "cannot train"),
        ("evaluate { report(a = samples.length) }", "`samples` belongs to the training step"),
        ("evaluate { rollout.sync(actor) }", "would change `rollout`"),
        (f"every 2 {{ evaluate {{ report(a = {SCORED}) }} }}", "neither hold another block nor stand in one"),
        (f"evaluate {{ when step > 2 {{ report(a = {SCORED}) }} }}", "neither hold another block nor stand in one"),
        (f"evaluate {{ report(a = pass_at({SCORED}, k = 3)) }}", "cannot choose 3 of 2 samples"),
        (f"evaluate {{ report(a = majority(2 * {SCORED})) }}", "needs each sample's answer"),
        ("evaluate { report(a = actor.loss(questions, cross_entropy())) }", "takes examples or pairs"),
        (f"evaluate every 0 {{ report(a = {SCORED}) }}", "must be a whole number from 1"),
    ],
)
def test_a_mistake_in_an_evaluation_is_one_error(tmp_path, statement, message):
    (found,) = compiled(tmp_path, REINFORCED.replace(SYNC, f"{SYNC}  {statement}\n")).diagnostics
    assert message in found.message


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (EVALUATED, ["example.checkpoint.keep_best=acc"], "no `evaluate` block reports `acc`"),
        (MIXED, ["questions.source.a.weight=2"], "source `b` lacks `weight`"),
        (MIXED, ["questions.path=c.csv"], "each has its own `path`"),
        (MIXED, ["questions.source.a.rewards=[rollout]"], "`rollout` is no reward that scores `questions`"),
        (REINFORCED, ["actor.optimizer.min_lr=1e-6"], "no effect on a constant learning rate"),
        (REINFORCED, ["actor.lora.rank=2", "actor.lora.targets=lm_head"], "no projection `lm_head`"),
        (REINFORCED, ["example.log.wandb=a/b/c"], "team/project"),
        (REINFORCED.replace("rule = exact_match", 'judge = "http://a/v1", rubric = "{completion}"'), [], "which model"),
        (REINFORCED.replace("rule = exact_match", 'judge = actor, rubric = "{completion}"'), [], "is no generator"),
        (
            REINFORCED.replace(
                "rule = exact_match", 'judge = "http://a", rubric = "{completion}", args { model = "m" }'
            ),
            ["questions.stays_on=main"],
            "sends its rows to a URL",
        ),
    ],
)
def test_a_mistake_in_a_key_is_one_error(tmp_path, text, overrides, message):
    (found,) = compiled(tmp_path, text, *overrides).diagnostics
    assert message in found.message


def test_an_evaluation_changes_nothing_of_the_steps_calls_and_syncs_only_what_is_behind(tmp_path):
    for lag, temporary in (("", []), (", lag = 1", [True])):
        plain, plan = (
            compiled(tmp_path, it.replace("sync(actor", f"sync(actor{lag}")).plan for it in (REINFORCED, EVALUATED)
        )
        assert tuple(call for call in plan.calls if not call.evaluates) == plain.calls
        assert [call.temporary for call in plan.calls if isinstance(call, Sync) and call.evaluates] == temporary
        assert plan_from_json(plan_to_json(plan)) == plan


def test_evaluate_is_still_a_name_and_its_block_is_formatted(tmp_path):
    assert not compiled(tmp_path, REINFORCED.replace("samples", "evaluate")).diagnostics
    assert "  evaluate every 5 { report(" in formatted(
        Source("", EVALUATED.replace("evaluate every 5 {", "evaluate  every   5{"))
    )


def test_all_rows_are_estimated_from_the_files_where_they_are_at_hand(tmp_path):
    def sampled(text, *overrides):
        plan = compile_counted(load_text(text, overrides, tmp_path / "spec.dsl")).plan
        return [call.result.rows for call in plan.calls if isinstance(call, Generate)], plan.estimate.step_seconds

    assumed = sampled(EVALUATED)
    (tmp_path / "questions.jsonl").write_text((json.dumps({"prompt": "a", "answer": 1}) + "\n") * 5000)
    counted = sampled(EVALUATED)
    assert (assumed[0], counted[0], counted[1] > 2 * assumed[1]) == ([64, None], [64, 10_000], True)
    assert sampled(REINFORCED, "questions.batch=all")[0] == [20_000]


def test_a_plan_holds_templates_as_text_and_urls_as_they_are(tmp_path):
    (tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf{{ messages }}\r\n")
    plan = compiled(
        tmp_path, MIXED, "tiny.chat_template=" + str(tmp_path / "chat.jinja"), "questions.source.a.path=s3://b/k"
    ).plan
    assert plan.models["tiny"].chat_template == "{{ messages }}\n"
    assert plan.data["questions"].paths == ("s3://b/k", f"{tmp_path}/b/*")
    assert plan_from_json(plan_to_json(plan)) == plan


@pytest.mark.parametrize("setting", ['chat_template="{{ messages }}"', "chat_template_kwargs.enable_thinking=false"])
def test_held_out_data_is_written_as_the_training_data_is(tmp_path, setting):
    text = EVALUATED.replace(SCORED, SCORED.replace("questions", "holdout"))
    text += '\ndata holdout: prompts { path = "holdout.jsonl", batch = 4, max_tokens = 64 }'
    [error] = (it for it in compiled(tmp_path, text, f"questions.{setting}").diagnostics if it.severity == "error")
    assert "which `holdout` does not set" in error.message
    assert compiled(tmp_path, text, f"questions.{setting}", f"holdout.{setting}").plan
    assert compiled(tmp_path, text, f"tiny.{setting}").plan


@pytest.mark.parametrize("query", ["X-Amz-Date=1&X-Amz-Signature=0123abcd4567", "sv=1&sig=AbCd%2B123456"])
def test_a_signed_url_is_a_secret(tmp_path, query):
    found = compiled(tmp_path, REINFORCED.replace("questions.jsonl", f"https://example.com/a.csv?{query}")).diagnostics
    assert "misplaced-secret" in [it.code for it in found]


def test_eval_keeps_what_the_spec_says_of_its_model():
    spec = load_text(EVALUATED, ['tiny.source="a/b"', 'tiny.tokenizer="c/d"', "tiny.context=512"])
    same, other = (for_evaluation(spec, quoted(it, Path()), False) for it in ("a/b", "e/f"))
    assert same.models[same.roles["rollout"].model] == spec.models["tiny"]
    model = other.models[other.roles["rollout"].model]
    assert (model.source, model.tokenizer, model.context) == ("e/f", None, 512)


@pytest.mark.parametrize("command", ["compile", "eval", "export", "plot", "report", "sweep"])
def test_only_a_run_writes_to_a_url(command):
    result = CliRunner().invoke(build_app((command,)), [command, "--out", "s3://bucket/x", "."])
    assert (result.exit_code, "takes a path on this machine" in result.output) == (2, True)
