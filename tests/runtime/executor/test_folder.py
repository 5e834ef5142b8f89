"""What a run does to its folder."""

import subprocess
import sys

import pytest

from distrl.compiler.plan.file import plan_to_json
from distrl.runtime.errors import InputError
from distrl.runtime.executor.folder import RunFolder
from distrl.runtime.files import new_ray_logs
from distrl.runtime.workers.trace import Timing, Trace
from tests.support.namespace import loopback_only
from tests.support.runs import SPECS, plan_of

TINY_SFT = SPECS / "tiny_sft.dsl"
THEIRS = '{"format_version": 1, "step": 3, "owner": "me"}\n'


def start(path, *settings, after_step=0):
    plan = plan_of(TINY_SFT, *settings)
    with RunFolder(path) as folder:
        (new_ray_logs(folder.logs) / "head.log").write_text("ours")
        with Trace(folder.trace_file()) as trace:
            trace.add([Timing("student", "train", 0, "here", 1, 0, 1)])
        folder.check_owner(plan)
        return folder.begin(plan, after_step)


@pytest.mark.parametrize(
    "name",
    [
        *("plan.json", "run.json", "metrics.jsonl", "samples.jsonl", "fallbacks.jsonl", "trace.json", ".lock"),
        *("tensorboard/events.out", "wandb/run.json"),
    ],
)
def test_someones_file_under_a_name_of_ours_is_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(THEIRS)
    with pytest.raises(InputError, match=name.partition("/")[0]):
        start(tmp_path, "tiny_sft.log.tensorboard=true", "tiny_sft.log.wandb=mine")
    assert (tmp_path / name).read_text() == THEIRS


def test_other_files_stay_and_a_compiled_plan_is_ours(tmp_path):
    theirs = [tmp_path / name for name in ("notes.txt", "logs/head.log", "logs/ray-1/head.log", "tensorboard/events")]
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(THEIRS)
    (tmp_path / "plan.json").write_text(plan_to_json(plan_of(TINY_SFT)))
    for _ in range(2):
        start(tmp_path)
    assert {file.read_text() for file in theirs} == {THEIRS}


def test_a_damaged_line_costs_no_other(tmp_path):
    start(tmp_path)
    lines = [
        b'{"step": 1}',
        b'{"step": 2, "lo',
        b'{"note": "mine"}',
        b"\xff\0",
        b'{"step": 3}',
        b'{"step": 4}',
        b'{"st',
    ]
    (tmp_path / "metrics.jsonl").write_bytes(b"\n".join(lines))
    aside = start(tmp_path, after_step=3)
    assert (tmp_path / "metrics.jsonl").read_bytes().split(b"\n") == [*lines[0:5:2], b""]
    assert aside.read_bytes().splitlines() == [lines[1], lines[3], *lines[5:]]


def test_a_last_line_without_its_end_is_not_joined_to_the_next(tmp_path):
    start(tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}')
    start(tmp_path, after_step=1)
    RunFolder(tmp_path).append("metrics.jsonl", [{"step": 2}])
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n{"step": 2}\n'


def test_another_experiment_cannot_take_over_a_folder(task, tmp_path):
    with RunFolder(tmp_path) as folder:
        folder.begin(plan_of(TINY_SFT), 0)
        folder.append("metrics.jsonl", [{"step": 1}])
        folder.check_owner(plan_of(TINY_SFT))
        with pytest.raises(InputError, match="experiment `tiny_sft`"):
            folder.check_owner(plan_of(task))


@pytest.mark.slow
def test_a_full_disk_is_named_before_ray_starts(tmp_path):
    script = 'mount -t tmpfs -o size=64k tmpfs "$1" && "$0" run "$2" --out "$1/run"'
    command = ["unshare", "--mount", "sh", "-c", script, f"{sys.prefix}/bin/distrl", tmp_path, TINY_SFT]
    done = subprocess.run(loopback_only(command), capture_output=True, text=True, timeout=120)
    assert (done.returncode, "starting Ray" in done.stdout) == (1, False)
    assert f"the disk of {tmp_path}/run is full" in done.stderr
