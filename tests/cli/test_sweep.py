import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from distrl.cli.app import build_app
from distrl.cli.sweeping.folder import open_folder
from distrl.cli.sweeping.picture import lines_of
from distrl.cli.sweeping.points import Result, points_of
from distrl.dsl.load import load
from tests.compiler.estimate.specs import SPECS

SCALING = SPECS / "gpt_scaling.dsl"
TINY = (SPECS / "tiny_sft.dsl").read_text()


def sweep(*arguments):
    return CliRunner().invoke(build_app(("sweep",)), ["sweep", *map(str, arguments)], env={"COLUMNS": "80"})


def results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def with_sweep(folder, block, text=TINY):
    (folder / "spec.dsl").write_text(f"{text}\nsweep {{\n{block}\n}}")
    return folder / "spec.dsl"


def test_an_estimate_covers_every_point_and_draws_a_line_for_each_setting(tmp_path):
    assert sweep(SCALING, "--estimate", "--out", tmp_path).exit_code == 0
    records = results(tmp_path)
    assert [each["status"] for each in records] == ["ok"] * 24
    assert records[5]["settings"] == {
        "student.parallel.dp": 8,
        "student.parallel.tp": 1,
        "student.parallel.pp": 1,
        "student.offload": ["activations"],
        "gpt.layers": 16,
    }
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    axes = load(SCALING).sweep
    done = [(point, Result(**record)) for point, record in zip(points_of(axes), records, strict=True)]
    label, _, lines = lines_of(axes, done, None, "step_seconds")
    assert (label, len(lines)) == ("parameters", 8)
    assert all(len(line) == 3 and sorted(line, key=lambda point: point[1]) == line for line in lines.values())


def test_a_series_ends_at_its_first_failure_and_others_go_on(tmp_path):
    spec = with_sweep(tmp_path, "grow tiny.layers in [2, 3, 4]\nvary student.parallel.pp in [1, 2]")
    assert sweep(spec, "--estimate", "--out", tmp_path / "out", "--set", "main.devices_per_node=2").exit_code == 0
    records = results(tmp_path / "out")
    assert [each["status"] for each in records] == ["ok", "ok", "ok", "rejected", "ok", "skipped"]
    assert "3 layers" in records[3]["reason"]


def test_it_fails_without_a_launch_if_every_point_is_rejected(tmp_path):
    result = sweep(with_sweep(tmp_path, "vary student.parallel.tp in [3, 5]"), "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert [each["status"] for each in results(tmp_path / "out")] == ["rejected"] * 2
    assert not (tmp_path / "out" / "logs").exists()


HEADER = {"sweep.json": '{"format_version": 1, "estimated": false}'}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"notes.txt": "mine"}, "not a sweep's folder"),
        ({"sweep.json": '{"format_version": 99}'}, "format version 99"),
        ({"sweep.json": '{"format_version": 1}'}, "distrl did not write"),
        ({**HEADER, "results.jsonl": "{oops\n"}, "results.jsonl:1"),
        ({**HEADER, "results.jsonl": '{"settings": {}, "status": "ok", "digest": "a"}'}, "holds measurements"),
    ],
)
def test_a_folder_with_something_to_lose_is_left_alone(tmp_path, files, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = sweep(SCALING, "--estimate", "--out", tmp_path)
    assert result.exit_code == 1
    assert words in result.output
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files


def test_two_sweeps_cannot_share_a_folder(tmp_path):
    with open_folder(tmp_path, estimated=True):
        assert "another sweep" in sweep(SCALING, "--estimate", "--out", tmp_path).output


@pytest.mark.long
def test_real_points_outlive_a_failure_and_are_not_run_twice(tmp_path):
    # The second learning rate overflows the weights, so that a later loss is not finite.
    spec, out = with_sweep(tmp_path, "vary student.optimizer.lr in [1e-3, 1e18, 1e-2]"), tmp_path / "out"
    command = [Path(sys.executable).with_name("distrl"), "sweep", spec, "--out", out, "--y", "student/loss"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    first, broken, last = records = results(out)
    assert [each["status"] for each in records] == ["ok", "failed", "ok"]
    assert "the update was not applied" in broken["reason"]
    steps = [json.loads(line) for line in (out / last["folder"] / "metrics.jsonl").read_text().splitlines()]
    assert last["step_seconds"] == pytest.approx((steps[1]["seconds"] + steps[2]["seconds"]) / 2, rel=0.01)
    assert last["metrics"]["student/loss"] == steps[2]["student/loss"] != first["metrics"]["student/loss"]
    assert not list(out.rglob("*.distcp"))

    assert sweep(spec, "--out", out).exit_code == 0
    assert results(out) == records
    changed = sweep(spec, "--out", out, "--set", "noise.batch=4")
    assert changed.exit_code == 1
    assert "has changed" in changed.output
    assert results(out) == records
