import os
import shutil
import struct
import subprocess
import sys
from contextlib import nullcontext

import pytest

from distrl.compiler.driver import compile_loaded
from distrl.compiler.plan.experiment import Log
from distrl.dsl.load import load_text
from distrl.runtime.errors import InputError
from distrl.runtime.tracking.trackers import Trackers


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for steps, offset in ((range(1, 5), 0.0), (range(3, 6), 0.5)):
        trackers = Trackers(tmp_path, Log(tensorboard=True), "sums", steps.start)
        for step in steps:
            trackers.write(step, {"step": step, "actor/loss": step + offset, "note": "text"})
        trackers.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Tags()["scalars"] == ["actor/loss"]
    points = [(event.step, event.value) for event in events.Scalars("actor/loss")]
    assert points == [(1, 1), (2, 2), (3, 3.5), (4, 4.5), (5, 5.5)]


def test_a_missing_extra_is_named_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install .*\[wandb\]"):
        Trackers(tmp_path, Log(wandb="project"), "sums")


WANDB_RUN = """
import sys, pathlib, psutil
from contextlib import suppress
from distrl.compiler.plan.experiment import Log
from distrl.runtime.tracking.trackers import Trackers
for steps, crashes in (([1, 2], True), ([3], False)):
    with suppress(KeyError), Trackers(pathlib.Path(sys.argv[1]), Log(wandb="project"), "sums", steps[0]) as trackers:
        for step in steps:
            trackers.write(step, {"loss": step / 4})
        if crashes:
            raise KeyError
assert not psutil.Process().children()
"""


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    content, position = file.read_bytes(), 7  # a LevelDB log: 7 bytes of header for the file, and for each record
    while position < len(content):
        _, size, _ = struct.unpack_from("<IHB", content, position)
        yield Record.FromString(content[position + 7 : position + 7 + size])
        position += 7 + size


def wandb_history(file):
    for record in wandb_records(file):
        if items := {item.key or item.nested_key[0]: item.value_json for item in record.history.item}:
            yield int(items["_step"]), float(items["loss"])


@pytest.mark.slow
def test_a_wandb_run_shows_its_crash_and_goes_on_under_its_id(tmp_path):
    pytest.importorskip("wandb")
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "--net", "ip", "link"], capture_output=True).returncode
    ):
        pytest.skip("it needs a network namespace, so that nothing can leave the machine")
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    environment = os.environ | {"WANDB_MODE": "offline", "WANDB_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([*isolated, sys.executable, "-c", WANDB_RUN, tmp_path], env=environment, check=True, timeout=120)
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (2, 1)
    assert sorted(point for file in files for point in wandb_history(file)) == [(1, 0.25), (2, 0.5), (3, 0.75)]
    exits = {
        next(wandb_history(file))[0]: [it.exit.exit_code for it in wandb_records(file) if it.HasField("exit")]
        for file in files
    }
    assert exits == {1: [1], 3: [0]}


@pytest.mark.parametrize(
    "name", ["team/project", "team/a/b", "a#b", "50%", "a:b", "why?", "x" * 129, "x" * 128, "my project.v2"]
)
def test_lint_refuses_the_project_names_that_wandb_does(name):
    wandb = pytest.importorskip("wandb")
    spec = load_text(f'experiment e {{ steps = 1, log {{ wandb = "{name}" }} }}')
    refused = any("wandb" in found.message for found in compile_loaded(spec, goal="lint").diagnostics)
    with pytest.raises(wandb.errors.UsageError) if refused else nullcontext():
        project = name.removeprefix("team/")
        assert wandb.Settings(project=project).project == project
