"""A long call that makes progress lives, and one that makes none is named."""

import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest

from distrl.compiler.plan.placement import Parallel
from distrl.runtime.executor import recorder
from distrl.runtime.executor.deployment import Deployment
from distrl.runtime.executor.faults import HungError
from distrl.runtime.workers.group import WorkerGroup
from tests.runtime.executor.slow_workers import Slow
from tests.support.namespace import loopback_only
from tests.support.runs import ROOT, plan_of

pytestmark = pytest.mark.slow

HERE = Path(__file__).with_name("spec.dsl")
WORKERS = """
experiment patience {{ steps = 1, timeout = 3s }}
pool main {{ devices_per_node = 2, device = cpu }}
role first: worker {{ class = "slow_workers.py:Slow", pool = main, method work {{ dispatch = broadcast }} }}
role second: worker {{ class = "slow_workers.py:Slow", pool = main[0:1], method work {{ dispatch = broadcast }} }}
pipeline {{
{}
}}
"""


@pytest.mark.devices(2)
@pytest.mark.long
def test_calls_that_outlast_the_timeout_live_while_they_or_what_they_wait_for_advance(run, tmp_path):
    pipeline = f'done = first.work("advance", 6)\nsecond.work("download", 6, "{tmp_path}/file", done)'
    assert [line["step"] for line in run(HERE, text=WORKERS.format(pipeline))] == [1]


@pytest.mark.devices(2)
def test_a_rank_that_hangs_is_named_while_other_processes_still_work(run):
    with pytest.raises(HungError, match=r"`first` rank 1 .* hangs in `work`: no progress within .* 3 s") as caught:
        run(HERE, text=WORKERS.format('first.work("spin", 0)\nsecond.work("advance", 1000)'))
    assert "in spin" in str(caught.value)


@pytest.mark.long
@pytest.mark.devices(2)
def test_a_trainer_waits_on_its_link_through_a_long_generate(run, task, monkeypatch):
    """The generator's processes are kept busy, so the trainer's `send` begins long before their `receive`."""

    def delayed(deployment, call, step):
        processes = deployment.backend.sets[deployment.plan.roles["rollout"].processes]
        groups.append(WorkerGroup(processes, Slow, parallel=Parallel()))
        groups[-1].call("work", ("advance", 12), dispatch="broadcast")
        return sync(deployment, call, step)

    sync, groups = Deployment.sync, []
    monkeypatch.setattr(Deployment, "sync", delayed)
    apart = ("main.devices_per_node=2", "actor.pool=main[0:1]", "rollout.pool=main[1:2]")
    assert len(run(task, *apart, "tiny_grpo.steps=1", "tiny_grpo.timeout=5s")) == 1
    assert groups
    for group in groups:
        group.close()


@pytest.mark.devices(2)
def test_roles_in_other_processes_on_the_same_device_take_turns(session, task, tmp_path):
    """With a lag, the generator's next call needs nothing of the update, and would run beside it."""

    text = task.read_text().replace("rollout.sync(actor)", "rollout.sync(actor, lag = 1)")
    plan = plan_of(task, "main.devices_per_node=1", "main.share=device", "tiny_grpo.steps=4", text=text)
    timings, collect = [], recorder.collect_metrics

    def collecting(step, *args, **kwargs):
        timings.extend(timing for future in step.futures for timing in future.timings)
        return collect(step, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "collect_metrics", collecting)
        session.run(plan, tmp_path, time_limit=300)
    work = [it for it in timings if it.group in ("actor", "rollout") and "sync" not in it.label]
    assert len({it.pid for it in work}) == 2
    assert [(a, b) for a, b in combinations(work, 2) if a.start < b.end and b.start < a.end] == []


@pytest.mark.long
def test_under_torchrun_the_ranks_name_the_one_that_hangs():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = loopback_only([*torchrun, "--nproc-per-node=2", "-m", "tests.runtime.executor.slow_workers"])
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stdout) == (1, "the long call ended\n"), ended.stderr
    assert "error: rank 1 on" in ended.stderr
    assert "in spin" in ended.stderr
