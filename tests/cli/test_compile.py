import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from distrl.cli.app import build_app
from distrl.compiler.plan.file import read_plan
from tests.compiler.support import SPECS


def distrl(*arguments):
    return CliRunner().invoke(build_app(("compile", "lint")), ["compile", *map(str, arguments)], env={"COLUMNS": "80"})


def test_the_screen_shows_devices_layouts_calls_and_batches_in_80_columns():
    result = distrl(SPECS / "ppo_async.dsl")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "\x1b" not in result.stdout
    assert {"8-15 1 critic", "actor.train split_reduce metrics step > 10"} <= set(lines)
    for text in ("dp=2 tp=2 pp=2 vpp=2", "512 prompts x 1 = 512 samples", "512 rows / 4 updates = 128", "64 rows a"):
        assert text in " ".join(lines)
    assert "`train` was not checked" in result.stderr


def test_an_assumed_device_is_named_beside_the_json():
    result = distrl(SPECS / "sums.dsl", "--json", "--set", "local.devices_per_node=2")
    assert json.loads(result.stdout)["roles"]["actor"]["groups"]["dp"] == [[0, 1]]
    assert "`device = auto` is taken as a CPU in `local`" in result.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("questions.batch=500", "500 rows"),
        ('questions.columns.prompt="[bold]question"', "[bold]question"),
        ("actor.parallel.tp=2", "error[tensor-split]"),
    ],
)
def test_a_mistake_exits_with_1_and_writes_nothing(tmp_path, override, message):
    result = distrl(SPECS / "sums.dsl", "--set", override, "--out", tmp_path / "out")
    assert (result.exit_code, result.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert message in result.stderr


def test_a_missing_spec_is_bad_usage(tmp_path):
    assert distrl(tmp_path / "absent.dsl").exit_code == 2


def test_out_holds_the_plan_and_no_launch_of_an_earlier_one(tmp_path):
    assert distrl(SPECS / "tiny_sft.dsl", "--out", tmp_path).exit_code == 0
    assert os.access(tmp_path / "torchrun.sh", os.X_OK)
    assert distrl(SPECS / "ppo_async.dsl", "--out", tmp_path).exit_code == 0
    assert read_plan(tmp_path / "plan.json").experiment.name == "ppo_async"
    assert not (tmp_path / "torchrun.sh").exists()
    result = distrl(SPECS / "tiny_sft.dsl", "--out", tmp_path / "plan.json")
    assert (result.exit_code, "cannot write into" in result.stderr) == (1, True)


def test_a_missing_config_is_downloaded_once(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--else"
    config = {"model_type": "gpt2", "n_layer": 3, "n_embd": 32, "n_head": 2, "vocab_size": 64}
    asked = []

    def download(source, name):
        asked.append(source)
        for path, text in {"refs/main": "abc", f"snapshots/abc/{name}": json.dumps(config)}.items():
            (repository / path).parent.mkdir(parents=True)
            (repository / path).write_text(text)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    for _ in range(2):
        result = distrl(SPECS / "sums.dsl", "--json", "--set", "smol.source=someone/else")
        assert json.loads(result.stdout)["models"]["smol"]["architecture"]["pattern"] == [0] * 3
    assert asked == ["someone/else"]


def test_plans_are_the_same_in_every_process_which_imports_no_runtime():
    program = shutil.which("distrl", path=Path(sys.executable).parent)
    command = [sys.executable, "-X", "importtime", program, "compile", "--json", SPECS / "grpo_7b.dsl"]
    runs = [
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True, text=True, check=True)
        for seed in ("1", "2")
    ]
    imported = {line.rpartition("|")[2].strip() for line in runs[0].stderr.splitlines()}
    assert runs[0].stdout == runs[1].stdout
    assert "lark" in imported
    assert imported.isdisjoint({"torch", "ray", "transformers", "megatron"})
