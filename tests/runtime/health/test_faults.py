"""Each fault, made for real in a run of the real command."""

import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from distrl.runtime.checkpoint.manifest import read_checkpoint
from tests.support.commands import DISTRL, set_flags
from tests.support.ray_cluster import RayNode, ray_cluster
from tests.support.runs import SPECS, lines_of, results
from tests.support.sabotage import Sabotaged, fault, follow

pytestmark = pytest.mark.long

RESTARTING = ("tiny_grpo.steps=4", "tiny_grpo.restarts=5")


def culprit(run, number=0):
    return f"`actor` rank 1 on 127.0.0.1 (pid {run.struck[number]['pid']})"


def steps_of(folder):
    return [line["step"] for line in lines_of(folder)]


@pytest.mark.parametrize(
    ("kind", "told"),
    [("nan", "failed in `train`:\nits loss is nan"), ("memory", "ran out of memory in `train`")],
)
def test_a_fault_that_would_repeat_is_named_and_reaches_no_checkpoint(task, tmp_path, kind, told):
    run = Sabotaged(task, tmp_path, [fault(kind, "train", 4)])
    outcome = run.run(*RESTARTING)
    assert (outcome.code, outcome.left) == (1, [])
    assert f"error: {culprit(run)} {told}" in outcome.text
    assert "the run does not restart" in outcome.text
    assert (steps_of(run.out), run.checkpoints) == ([1, 2, 3], ["step-000002"])


def test_the_rank_that_hangs_is_named_and_not_the_peer_that_waits(task, tmp_path):
    run = Sabotaged(task, tmp_path, [fault("loop", "train", 2), fault("freeze", "train", 4)])
    outcome = run.run(*RESTARTING, "tiny_grpo.timeout=10s")
    assert (outcome.code, outcome.left, steps_of(run.out)) == (0, [], [1, 2, 3, 4]), outcome.text
    assert f"{culprit(run)} hangs in `train`: no progress within" in outcome.text
    assert "in stuck_in_a_loop\nrestart 1 of 5" in outcome.text
    assert f"{culprit(run, 1)} hangs in `train`: it has no heartbeat" in outcome.text


def test_a_frozen_rank_is_found_long_before_the_timeout(task, tmp_path):
    run = Sabotaged(task, tmp_path, [fault("freeze", "train", 2)])
    outcome = run.run()
    assert (outcome.code, outcome.left) == (1, [])
    assert f"error: {culprit(run)} hangs in `train`: it has no heartbeat" in outcome.text


def test_sigterm_saves_even_when_a_wrapper_repeats_it(task, tmp_path):
    def terminate(process, line):
        if re.match(r"step +3/", line):
            os.kill(psutil.Process(process.pid).children()[0].pid, signal.SIGTERM)
            process.terminate()  # `timeout` passes it on

    run = Sabotaged(task, tmp_path)
    outcome = follow(run.command("tiny_grpo.steps=1000", "tiny_grpo.checkpoint.every=500"), terminate)
    assert (outcome.code, outcome.left) == (143, []), outcome.text
    assert run.checkpoints == [f"step-{steps_of(run.out)[-1]:06d}"]


def test_a_lost_node_is_named_and_its_replacement_carries_on(tmp_path):
    def replace_the_node(process, line):
        if re.match(r"step +5/", line) and not lost:
            lost.append(cluster.lose("10.0.0.2"))
        if "for devices" in line:
            cluster.add(RayNode("10.0.0.3"))

    lost = []
    settings = set_flags("main.nodes=2", "tiny_sft.steps=12", "tiny_sft.restarts=1", "tiny_sft.checkpoint.every=2")
    with ray_cluster(RayNode("10.0.0.1"), RayNode("10.0.0.2")) as cluster:
        command = cluster.command([DISTRL, "run", SPECS / "tiny_sft.dsl", *settings, "--address", cluster.address])
        outcome = follow([*command, "--out", tmp_path / "lost"], replace_the_node)
        assert outcome.code == 0, outcome.text
        assert follow([*command, "--out", tmp_path / "whole"]).code == 0
    assert re.search(r"`student` rank 1 on 10.0.0.2 \(pid \d+\) died.*:\nits node was lost", outcome.text), outcome.text
    assert results(lines_of(tmp_path / "lost")) == results(lines_of(tmp_path / "whole"))


def test_a_full_disk_is_a_clear_error_and_the_earlier_checkpoint_resumes(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    # It holds one checkpoint of 2 MB, and not two.
    script = 'mount -t tmpfs -o size=4M none "$0" && "$@"; code=$?; cp -r "$0/run" "$0/../run"; exit $code'
    as_root = ["--map-root-user"] if os.geteuid() else []
    if not shutil.which("unshare") or subprocess.run(["unshare", *as_root, "--mount", "true"]).returncode:
        pytest.skip("needs mount namespaces")
    run = [DISTRL, "run", SPECS / "tiny_sft.dsl", *set_flags("tiny_sft.checkpoint.every=1", "tiny_sft.restarts=1")]
    full = follow(["unshare", *as_root, "--mount", "sh", "-c", script, disk, *run, "--out", disk / "run"])
    assert full.code == 1
    assert re.search(r"cannot write the checkpoint .* \(0 MiB are free there\)", full.text), full.text
    assert "Traceback" not in full.text
    (kept,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert read_checkpoint(kept).step == 1
    assert "resuming after step 1" in follow([*run, "--out", tmp_path / "run"]).text
    assert steps_of(tmp_path / "run") == [1, 2, 3]
