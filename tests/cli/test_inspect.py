import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from distrl.cli.app import build_app
from tests.runtime.data.models import assistant, user
from tests.runtime.inspection.support import questions, write_spec
from tests.support.commands import DISTRL, set_flags
from tests.support.runs import SPECS

LONG = {"prompt": "long " * 20, "answer": "1"}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inspect(*arguments, code=0):
    result = CliRunner().invoke(build_app(("inspect", "lint")), ["inspect", *map(str, arguments)])
    assert result.exit_code == code, result.output or result.exception
    assert not isinstance(result.exception, Exception)
    return result.output


def function(name):
    return f'function = "rewards.py:{name}"'


def test_marks_show_without_colour(tmp_path):
    chat = [user("a  b <end>"), assistant(" x\ty "), user("c"), assistant("no", weight=0)]
    output = inspect(write_spec(tmp_path, [{"messages": chat}] * 2, "examples"), "--set", "train.max_tokens=99")
    lines = ["⟪<s>⟫⟪<start>⟫user↵", "a␣␣b <end>⟪<end>⟫↵", "⟪<start>⟫assistant↵", "⟦␣x⇥y␣⟪<end>⟫⟧↵"]
    assert "".join(f"  │ {line}\n" for line in lines) in output
    assert "  │ no⟪<end>⟫↵\n" in output
    assert "All 2 rows" in output
    assert "sample" not in output


def test_a_pair_shows_both_sides_and_tokens_their_ids(tmp_path):
    spec = write_spec(tmp_path, [{"prompt": "q", "chosen": " y", "rejected": "n"}] * 2, "pairs")
    assert "chosen: 4 tokens, 2 trained\n  │ ⟪<s>⟫q⟦␣y⟪</s>⟫⟧\n  rejected: 4 tokens" in inspect(spec)
    assert "│     2     260  ⟦␣y⟧\n" in inspect(spec, "--tokens")


def test_text_stays_text(tmp_path):
    text = "\x1b[2J[red]:smile:\r\u202e⟦\x9b"
    rows = [{"prompt": text, "answer": text, text: 1}] * 2
    output = inspect(write_spec(tmp_path, rows), "--gold", "--completion", text)
    assert not set(output) & set("\x1b\r\u202e\x9b")
    assert "‹U+001B›[2J[red]:smile:‹U+000D›‹U+202E›‹U+27E6›‹U+009B›" in output  # noqa: RUF001


def test_rows_are_picked_by_number_or_id_and_say_why_they_are_dropped(tmp_path):
    spec = write_spec(tmp_path, [LONG, *questions()]), *set_flags("train.overlong=drop")
    output = inspect(*spec, "--row", "rows.jsonl:1-2", "--id", 3)
    assert [line for line in output.splitlines() if line.startswith("rows.jsonl")] == [
        "rows.jsonl, row 1: dropped, as a row of more than 60 tokens",
        "rows.jsonl, row 2 (id 0)",
        "rows.jsonl, row 5 (id 3)",
    ]
    assert "dropped, as rows of more than 60 tokens: 1 of 7 (14.3%)\n    rows.jsonl, row 1: 101 tokens" in inspect(
        *spec
    )
    assert "cut from 101 tokens by truncate_left" in inspect(*spec, "--set", "train.overlong=truncate_left")
    assert "has no row 8" in inspect(*spec, "--row", 8, code=1)


def test_a_sample_says_that_it_is_one(tmp_path):
    spec = write_spec(tmp_path, [LONG, *questions(1)] * 600), *set_flags("train.overlong=drop")
    output = inspect(*spec, "--gold", "--sample", 50)
    assert "A seeded sample of 50 of the 1,200 rows" in output
    assert " of 50 sampled (" in output
    assert "of the sample's kept rows" in output
    assert (
        output
        == inspect(*spec, "--gold", "--sample", 50)
        != inspect(*spec, "--gold", "--sample", 50, "--set", "trial.seed=1")
    )
    assert "row 1200: its id needs --all" in inspect(*spec, "--row", 1200)
    output = inspect(*spec, "--row", 1200, "--all")
    assert "row 1200 (id 599)" in output
    assert "600 of 1,200 (50.0%)" in output


def test_a_row_that_would_stop_a_run_fails_the_command(tmp_path):
    output = inspect(write_spec(tmp_path, [*questions(), LONG, {"prompt": "", "answer": "1"}]), code=1)
    assert "row 8: `prompt` is empty" in output
    assert "row 7: it has 101 tokens" in output
    assert "kept: 6 of 8" in output


def test_gold_answers_that_fall_short_fail_the_command(tmp_path):
    spec = write_spec(tmp_path, questions(), reward='rule = regex, args { pattern = "#### ([0-9]+)" }')
    output = inspect(spec, "--gold", code=1)
    assert "gives 6 of 6 gold answers less than 1. If it looks for a form" in output
    assert "6 of 6 get the full reward" in inspect(spec, "--gold-format", "#### {gold}")
    inspect(spec, "--gold-format", "#### {gold}", "--full-reward", 2, code=1)
    assert "no row has a value in `gone`" in inspect(spec, "--gold-column", "gone", code=1)


def test_gold_comes_from_the_column_that_the_reward_reads(tmp_path):
    rows = [row | {"answer": "other"} for row in questions()]
    output = inspect(write_spec(tmp_path, rows, reward=function("verl")), "--gold")
    assert "6 of 6 get the full reward" in output
    assert "mean turns: 2" in output


def test_a_completion_shows_its_value_parts_and_text_fields(tmp_path):
    spec = write_spec(tmp_path, questions(), reward=function("trl"))
    output = inspect(spec, "--row", "2-3", "--completion", "2<start>")
    assert "unscored for rows.jsonl, row 2" in output
    assert "  1 for rows.jsonl, row 3\n  │ 2\n  That is not quite the text given" in output
    assert 'said = "2"' in output
    assert "1 row left unscored" in inspect(spec, "--gold")


def test_failures_fallbacks_and_slow_calls_are_told(tmp_path):
    spec = write_spec(tmp_path, questions(), reward=function("picky"))
    output = inspect(spec, "--gold", code=1)
    assert "rows.jsonl, row 4" in output
    assert "return 1 / (int(answer) - 3)" in output
    assert "its `fallback` stood in" in inspect(spec, "--row", 4, "--completion", "", "--set", "judge.fallback=0")
    spec = write_spec(tmp_path, questions(), reward=function("slow") + ", timeout = 0.01s")
    assert "a run would end it at its `timeout`" in inspect(spec, "--completion", "")


def test_a_reward_runs_in_this_process_and_its_secrets_are_masked(tmp_path, monkeypatch):
    spec = write_spec(tmp_path, questions(), reward=function("tells") + ', args { api_key = "${env:JUDGE}" }')
    inspect(spec, "--set", "actor.env.KEY=${env:NOT_SET}")
    assert "export JUDGE=" in inspect(spec, "--gold", code=1)
    monkeypatch.setenv("JUDGE", "inspect-open-sesame")
    output = inspect(spec, "--gold", "--set", "actor.env.KEY=${env:NOT_SET}", code=1)
    assert f"process {os.getpid()} has ***" in output
    assert "ValueError: refused ***" in output
    assert "sesame" not in output
    assert "\x1b" not in output


def test_a_reward_model_needs_weights(tmp_path):
    spec = write_spec(tmp_path, questions(), reward="model = tiny, pool = main")
    assert "`judge` is a reward model, which needs its weights" in inspect(spec, "--gold", code=1)


def test_data_that_stays_on_a_pool_goes_to_a_pipe_only_by_name(tmp_path):
    spec = write_spec(tmp_path, [{"text": "private"}] * 2, "examples"), "--set", "train.stays_on=main"
    assert "private" not in inspect(*spec) + inspect(*spec, "--row", 1, code=1)
    before = set(tmp_path.rglob("*"))
    assert "private" in inspect(*spec, "--data", "train")
    assert set(tmp_path.rglob("*")) == before
    (tmp_path / "rows.jsonl").unlink()
    assert "Inspect it on a node of that pool" in inspect(*spec)


def test_random_data_has_no_text():
    assert "`noise` is random" in inspect(SPECS / "tiny_sft.dsl")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--row", "3-1"], "it takes 7, 7-9"),
        (["--data", "test"], "no data `test`, only `train`"),
        (["--gold", "--reward", "jury"], "Choose from `judge`"),
        (["--gold-format", "####"], "it needs {gold}"),
    ],
)
def test_bad_options_are_explained(tmp_path, arguments, said):
    assert said in inspect(write_spec(tmp_path, questions()), *arguments, code=2)


@pytest.mark.slow
def test_rows_are_shown_without_importing_torch_or_ray(tmp_path):
    command = [sys.executable, "-X", "importtime", DISTRL, "inspect", write_spec(tmp_path, questions())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"torch._C", "ray", "tokenizers"} == {"tokenizers"}
    assert "say 0⟪<end>⟫" in result.stdout


@pytest.mark.slow
def test_a_breakpoint_has_the_terminal_and_quitting_it_ends_the_command(tmp_path):
    spec = write_spec(tmp_path, questions(), reward=function("stops") + ", fallback = 0")
    typed = "p 'at' + answer\nc\np 'at' + answer\nq\n"
    result = subprocess.run(
        [DISTRL, "inspect", spec, "--gold"], input=typed, capture_output=True, text=True, timeout=120
    )
    assert "'at0'" in result.stdout
    assert "'at1'" in result.stdout
    assert (result.stdout.count("stops()"), result.returncode) == (2, 130)
