"""The emitted torchrun script on two machines."""

import signal

import psutil
import pytest

from tests.compiler.emit.support import KEY, KEYED, SPECS, assert_nowhere, compile_into, saved_step, steps_done
from tests.support.commands import distrl, set_flags, wait_until
from tests.support.machines import machines
from tests.support.runs import assert_same_results, lines_of


@pytest.mark.long
def test_nodes_find_each_other_and_save_when_one_is_told_to_stop(tmp_path):
    settings = ["tiny_sft.steps=1000000", "main.nodes=2", "student.parallel.tp=2", KEYED]
    compile_into(tmp_path, "tiny_sft", *settings)
    run = tmp_path / "run"
    with machines(tmp_path, "first", "second") as nodes:
        for rank, node in enumerate(nodes):
            node.environment |= {"NODE_RANK": str(rank), "MASTER_ADDR": "first", "JUDGE_API_KEY": KEY}
        launches = [node.start(tmp_path / "torchrun.sh", run) for node in nodes]
        wait_until(lambda: steps_done(run) or any(it.poll() is not None for it in launches))
        assert_nowhere([KEY], [process for node in nodes for process in node.processes()], tmp_path)
        psutil.Process(launches[1].pid).children()[0].send_signal(signal.SIGTERM)
        assert all(launch.wait(240) for launch in launches)
    steps = steps_done(run)
    assert saved_step(run) == steps > 0
    distrl("run", SPECS / "tiny_sft.dsl", "--out", tmp_path / "alone", *set_flags(f"tiny_sft.steps={steps}"))
    assert_same_results(lines_of(run), lines_of(tmp_path / "alone"))
