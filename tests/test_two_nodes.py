"""The smallest runs on two nodes: under torchrun, and on a Ray cluster that loses one."""

import os
import re
import subprocess

import pytest

from tests.compiler.emit.support import compile_into
from tests.support.commands import BIN, DISTRL, set_flags
from tests.support.namespace import loopback_only
from tests.support.ray_cluster import RayNode, ray_cluster
from tests.support.runs import SPECS, assert_same_results, lines_of
from tests.support.sabotage import follow

pytestmark = pytest.mark.slow
SETTINGS = ["main.nodes=2", "student.parallel.tp=2", "tiny_sft.checkpoint.every=2"]
BOTH_NODES = 'NODE_RANK=1 "$@" & NODE_RANK=0 "$@" && wait $!'


def test_a_run_that_loses_a_ray_node_resumes_under_torchrun(tmp_path):
    def kill_a_node(_, line):
        if re.match(r"step +3/", line):
            cluster.lose("10.0.0.2")

    def torchrun(out):
        script = loopback_only(["timeout", 300, "sh", "-c", BOTH_NODES, "sh", tmp_path / "launch/torchrun.sh", out])
        environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "MASTER_ADDR": "127.0.0.1"}
        done = subprocess.run(script, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run = tmp_path / "run"
    with ray_cluster(RayNode("10.0.0.1", cpus=1), RayNode("10.0.0.2", cpus=1)) as cluster:
        # It has far more steps than it can take before the node is gone.
        settings = set_flags(*SETTINGS, "tiny_sft.steps=100000")
        command = [DISTRL, "run", SPECS / "tiny_sft.dsl", *settings, "--address", cluster.address, "--out", run]
        lost = follow(cluster.command(command), kill_a_node)
    assert lost.code == 1
    assert re.search(r"`student` rank 1 on 10.0.0.2 \(pid \d+\) died", lost.text), lost.text
    saved = max(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))

    compile_into(tmp_path / "launch", "tiny_sft", *SETTINGS, f"tiny_sft.steps={saved + 3}")
    assert f"resuming after step {saved}" in torchrun(run)
    torchrun(tmp_path / "whole")
    assert_same_results(lines_of(run), lines_of(tmp_path / "whole"))
