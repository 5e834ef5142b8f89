"""What `distrl report` reads, writes and refuses. test_page.py has what a browser makes of it."""

import json
import subprocess
import sys

import pytest

from tests.cli.reporting.runs import contents, plan_text, report, score, write_run


@pytest.fixture
def written(tmp_path):
    def write(*arguments):
        result = report(*arguments, "--out", tmp_path / "report.html")
        assert result.exit_code == 0, result.output
        return result, contents(tmp_path / "report.html")

    return write


def test_a_torn_last_line_is_passed_over_and_a_damaged_one_is_named(tmp_path, written):
    metrics = [{"step": 1, "loss": 4, "kl": None}, {"step": 2, "loss": float("nan"), "kl": 1, "note": "x"}]
    run = write_run(tmp_path / "a", metrics, [score(), score(reward="high"), [], score(sample=1)])
    for name in ("metrics.jsonl", "samples.jsonl"):
        with (run / name).open("ab") as file:
            file.write('{"step": 3, "é'.encode()[:-1])
    result, blocks = written(run)
    warning = f"{run}/samples.jsonl, line 2: `reward` has a wrong value. It is left out, with 1 more"
    (shown,) = blocks["index"]["runs"]
    assert (result.stderr, shown["warnings"]) == (f"warning: {warning}\n", [warning])
    assert (shown["curves"], shown["samples"]) == ([["loss", [1], [4]], ["kl", [2], [1]]], 2)


def test_a_damaged_plan_costs_only_the_settings(tmp_path, written):
    result, blocks = written(write_run(tmp_path / "a", plan="{"))
    assert f"the settings are left out: {tmp_path}/a/plan.json is damaged" in result.stderr
    assert blocks["index"]["runs"][0]["curves"] == [["loss", [1], [1]]]


def test_the_scores_of_two_roles_share_a_sample_but_those_of_two_samplers_do_not(tmp_path, written):
    lines = [score(sample=it, reward=it, role=role) for role in ("judge", "style") for it in (0, 1)]
    _, blocks = written(write_run(tmp_path / "a", samples=[*lines, score(sampler="greedy", reward=None)]))
    (run,) = blocks["index"]["runs"]
    sets = [(it["role"], it["sampler"], [group[4] for group in it["groups"]]) for it in run["sets"]]
    assert sets == [
        ("judge", "rollout.generate", [[0, 1]]),
        ("style", "rollout.generate", [[0, 1]]),
        ("judge", "greedy", [[None]]),
    ]
    assert [[len(it["scores"]) for it in group] for group in blocks["completions-0"]] == [[2, 2], [1]]
    assert (run["samples"], len(run["rows"])) == (3, 1)


def test_a_row_is_known_by_its_id_and_a_made_up_prompt_by_its_text(tmp_path, written):
    lines = [score(step, prompt=f"version {step}") for step in (1, 2)]
    lines += [score(step, id=None, origin=None, prompt=text) for step, text in enumerate("aba", 3)]
    _, blocks = written(write_run(tmp_path / "a", samples=lines))
    assert [group[1] for group in blocks["index"]["runs"][0]["sets"][0]["groups"]] == [0, 0, 1, 2, 1]


def test_a_preview_leaves_out_the_instructions_that_all_prompts_share(tmp_path, written):
    lines = [score(row=it, prompt="Think it through. " * 20 + f"Solve:\n{it}0 + 1") for it in (1, 2)]
    _, blocks = written(write_run(tmp_path / "a", samples=lines))
    assert blocks["index"]["previews"] == ["… 10 + 1", "… 20 + 1"]


def test_beyond_the_limit_all_rewards_stay_and_some_completions(tmp_path, written):
    run = write_run(tmp_path / "a", samples=[score(step, completion="x" * 10_000) for step in range(1, 401)])
    result, blocks = written(run, "--max-text", 1)
    groups = blocks["index"]["runs"][0]["sets"][0]["groups"]
    assert (len(groups), "the completions of 24% of the groups" in result.stdout) == (400, True)
    assert 70 < sum(group[3] is not None for group in groups) < 130


def test_no_secret_reaches_the_page(tmp_path, written, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "made-up-in-env")
    monkeypatch.setenv("OUTSIDE", "made-up-outside")
    plan = json.loads(plan_text())
    plan["roles"]["judge"]["args"] = {"password": "made-up-in-plan", "named": "${env:OUTSIDE}", "model": "large"}
    forms = ["hf_" + "madeup" * 6, "me:madeup@judge", "https://me:madeup@j", "Bearer madeup1"]
    forms += ["-----BEGIN PRIVATE KEY-----\nmadeup", "made-up-in-env, made-up-outside and made-up-in-plan"]
    extra = {"error": "refused api_key=made-up-1", "password": "made-up-2", "request": {"secret": "made-up-3"}}
    lines = [score(row=at, prompt=it, completion=it, extra=extra) for at, it in enumerate(forms)]
    lines.append(score(2, completion='token = "abc123"'))
    _, blocks = written(write_run(tmp_path / "a", samples=lines, plan=json.dumps(plan)))
    text = json.dumps(blocks)
    assert ("madeup" in text, "made-up" in text) == (False, False)
    assert all(it in text for it in ("abc123", "refused api_key=", "${env:JUDGE_PASSWORD}", '"large"'))


def test_it_replaces_its_own_page_and_no_other(tmp_path, written):
    run, page = write_run(tmp_path / "a"), tmp_path / "report.html"
    written(run)
    _, blocks = written(run, write_run(tmp_path / "b"), run / "metrics.jsonl")
    assert [it["name"] for it in blocks["index"]["runs"]] == ["a", "b"]
    page.write_text("<!doctype html>\nmine")
    result = report(run, "--out", page)
    assert (result.exit_code, page.read_text()) == (1, "<!doctype html>\nmine")
    assert f"distrl did not write what is in {page}" in result.stderr


@pytest.mark.parametrize(("out", "file"), [("new/page", "new/page.html"), ("a", "a/report.html")])
def test_out_may_be_a_folder_or_lack_a_suffix(tmp_path, out, file):
    assert report(write_run(tmp_path / "a"), "--out", tmp_path / out).exit_code == 0
    assert "index" in contents(tmp_path / file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent is not a run's folder: it does not exist"),
        (["."], ". is not a run's folder: it has no metrics.jsonl"),
        (["swept"], "swept is a sweep. Name its runs: swept/points/*"),
        (["a", "--out", "a/metrics.jsonl/page.html"], "cannot write a/metrics.jsonl"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a")
    (write_run(tmp_path / "swept", metrics=()) / "sweep.json").write_text("{}")
    result = report(*arguments)
    assert (result.exit_code, message in result.stderr) == (1, True), result.output


def test_it_needs_nothing_of_the_run_extra(tmp_path):
    run = write_run(tmp_path / "a", samples=[score()], plan=plan_text())
    code = "import sys; sys.modules.update(torch=None, ray=None, numpy=None); from distrl.cli.app import main; main()"
    subprocess.run([sys.executable, "-c", code, "report", run, "--out", tmp_path], check=True)
    assert contents(tmp_path / "report.html")["index"]["runs"][0]["settings"]
