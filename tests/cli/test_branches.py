"""History, branches, prints and traces through the real commands."""

import json
import shutil
import subprocess

import pytest

from tests.support.commands import BIN, DISTRL, distrl, set_flags
from tests.support.namespace import loopback_only
from tests.support.ray_cluster import RayNode, ray_cluster
from tests.support.runs import SPECS, assert_same_results, lines_of

pytestmark = [pytest.mark.slow, pytest.mark.long]

LOSS = 'def loss(log_probs):\n    print("from the loss")\n    return -log_probs * {}\n'
FAILING = """
import os

def loss(log_probs):
    if os.environ["RANK"] == "1":
        print("last words")
        raise ValueError
    return log_probs
"""
SAVED = set_flags("experiment.checkpoint.every=1", "experiment.checkpoint.keep=all", "tiny.layers=1")


@pytest.fixture
def spec(tmp_path):
    text = (SPECS / "tiny_sft.dsl").read_text().replace("cross_entropy()", 'custom_loss("losses.py:loss")')
    (tmp_path / "spec.dsl").write_text(text)
    (tmp_path / "losses.py").write_text(LOSS.format(1))
    return tmp_path / "spec.dsl"


def succeeded(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_distrl_run_branches_and_the_same_command_resumes(spec, tmp_path):
    def run(*options):
        return distrl("run", *SAVED, *options, cwd=tmp_path)

    assert "what your code prints is in a/logs/prints.log" in succeeded(run("--out", "a"))
    assert (run("--at", 1).returncode, run("--from", "a", "--out", "a").returncode) == (2, 1)
    expected = lines_of(tmp_path / "a")
    succeeded(run("--from", "a", "--at", 1, "--out", "b", "--set", "experiment.steps=2", "--profile", 2))
    shutil.rmtree(tmp_path / "a")
    succeeded(run("--from", "a", "--at", 1, "--out", "b"))
    assert_same_results(lines_of(tmp_path / "b"), expected)
    first, second = lines_of(tmp_path / "b", "history.jsonl")
    assert (first["branched_from"]["step"], second["changes"]) == (1, ["experiment.steps: 2 -> 3"])
    assert (tmp_path / "b" / second["spec"]).read_text() == spec.read_text()
    assert list(tmp_path.glob("b/logs/profile-1/student.train.rank0.*"))


def test_torchrun_does_the_same(spec, tmp_path):
    def run(*options):
        launch = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m"]
        command = loopback_only([*launch, "distrl.runtime.executor.torchrun", "compiled/plan.json", *options])
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=400)

    succeeded(distrl("compile", *SAVED, "--set", "main.devices_per_node=2", "--out", "compiled", cwd=tmp_path))
    console = succeeded(run("--out", "a", "--profile", "2"))
    assert ("prints is in a/logs/prints.log" in console, "from the loss" in console) == (True, False)
    lines = (tmp_path / "a/logs/prints.log").read_text().splitlines()[1:]
    assert sorted(lines) == [f"[student rank {rank}] from the loss" for rank in (0, 1) for _ in range(12)]
    names = {it["name"] for it in json.loads((tmp_path / "a/trace.json").read_text())}
    assert {"forward", "backward", "optimizer"} < names
    assert len(list(tmp_path.glob("a/logs/profile-1/student.train.*"))) == 2

    (tmp_path / "losses.py").write_text(LOSS.format(0))
    assert "`student` had no gradient in step 2\n" in succeeded(run("--from", "a", "--at", "1", "--out", "b"))
    assert lines_of(tmp_path / "b")[0] == lines_of(tmp_path / "a")[0]
    (line,) = lines_of(tmp_path / "b", "history.jsonl")
    assert (line["changes"], line["after_step"]) == (["losses.py"], 1)
    assert (tmp_path / "b" / line["folder"] / "files/losses.py").read_text() == LOSS.format(0)

    (tmp_path / "losses.py").write_text(FAILING)
    assert run("--out", "c").returncode
    assert "[student rank 1] last words" in (tmp_path / "c/logs/prints.log").read_text()


def test_prints_come_from_a_node_that_cannot_see_the_runs_folder(tmp_path):
    (hidden := tmp_path / "driver").mkdir()
    (hidden / "talk.py").write_text(
        "from distrl.runtime import Worker\nclass Talker(Worker):\n    def talk(self): print(self.host)"
    )
    (hidden / "spec.dsl").write_text(
        "experiment talk { steps = 1 }\npool main { nodes = 2, device = cpu }\npipeline { talker.talk() }\n"
        'role talker: worker { class = "talk.py:Talker", pool = main, method talk { dispatch = broadcast } }'
    )
    with ray_cluster(RayNode("10.0.0.1"), RayNode("10.0.0.2", hidden=(str(hidden),))) as cluster:
        succeeded(cluster.run([DISTRL, "run", "--address", cluster.address], cwd=hidden))
    lines = (hidden / "runs/talk/logs/prints.log").read_text().splitlines()[1:]
    assert sorted(lines) == ["[talker rank 0] 10.0.0.1", "[talker rank 1] 10.0.0.2"]
