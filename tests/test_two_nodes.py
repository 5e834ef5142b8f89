"""The smallest run on two nodes: on a Ray cluster that loses one, and then under torchrun."""

import os
import re
import shutil
import subprocess

import pytest

from tests.compiler.emit.support import compile_into
from tests.support.commands import BIN, DISTRL, set_flags
from tests.support.namespace import loopback_only
from tests.support.ray_cluster import RayNode, ray_cluster
from tests.support.runs import SPECS, assert_same_results, lines_of
from tests.support.sabotage import follow

pytestmark = pytest.mark.slow
SETTINGS = ["main.nodes=2", "student.parallel.tp=2", "tiny_sft.checkpoint.every=3", "tiny_sft.checkpoint.keep=all"]
BOTH_NODES = 'NODE_RANK=1 "$@" & NODE_RANK=0 "$@" && wait $!'


def test_a_run_that_loses_a_ray_node_resumes_under_torchrun(tmp_path):
    def kill_a_node(_, line):
        if re.match(r"step +5/", line):
            cluster.lose("10.0.0.2")

    run = tmp_path / "run"
    with ray_cluster(RayNode("10.0.0.1", cpus=1), RayNode("10.0.0.2", cpus=1)) as cluster:
        settings = set_flags(*SETTINGS, "tiny_sft.steps=1000")
        command = [DISTRL, "run", SPECS / "tiny_sft.dsl", *settings, "--address", cluster.address, "--out", run]
        lost = follow(cluster.command(command), kill_a_node)
    assert lost.code == 1
    assert re.search(r"`student` rank 1 on 10.0.0.2 \(pid \d+\) died", lost.text), lost.text
    on_ray = lines_of(run)[:5]

    # The node may have outlived further checkpoints. From the first, torchrun takes steps 4 and 5 again.
    for later in sorted(run.glob("checkpoints/step-*"))[1:]:
        shutil.rmtree(later)
    compile_into(tmp_path / "launch", "tiny_sft", *SETTINGS, "tiny_sft.steps=5")
    script = loopback_only(["timeout", 600, "sh", "-c", BOTH_NODES, "sh", tmp_path / "launch/torchrun.sh", run])
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "MASTER_ADDR": "127.0.0.1"}
    resumed = subprocess.run(script, capture_output=True, text=True, env=environment)
    assert resumed.returncode == 0, resumed.stderr
    assert "resuming after step 3" in resumed.stdout
    assert_same_results(lines_of(run), on_ray)
    assert (run / "checkpoints/step-000005").is_dir()
