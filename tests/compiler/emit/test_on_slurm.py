"""The emitted script on a real Slurm, from an empty home folder."""

import math
import time
from datetime import datetime
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

from tests.compiler.emit.support import KEY, KEYED, SPECS, assert_nowhere, compile_into, saved_step, steps_done
from tests.support.commands import distrl, set_flags
from tests.support.runs import assert_same_results, lines_of
from tests.support.slurm import is_over, slurm_cluster
from tests.test_learning import assert_learned_sums

ENDLESS = "tiny_sft.steps=1000000"


@pytest.fixture
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


def raylets(slurm):
    return [process for process in slurm.processes() if process.name() == "raylet"]


def cancel_and_check(slurm, job, folder, *secrets):
    """The job has a token of its own, saves its last step, and leaves nothing behind."""
    first, second = raylets(slurm)
    [token] = {raylet.environ()["RAY_AUTH_TOKEN"] for raylet in (first, second)}
    assert (len(token), first.environ()["RAY_AUTH_MODE"]) == (64, "token")
    sessions = [it.partition("=")[2] for ray in (first, second) for it in ray.cmdline() if it.startswith("--temp_dir=")]
    assert_nowhere([token, *secrets], slurm.processes(), *sessions)
    slurm.run("scancel", job)
    assert slurm.wait(job, is_over)["JobState"] == "CANCELLED"
    assert saved_step(folder / "run") == steps_done(folder / "run") > 0
    assert_nowhere([token], [], folder, slurm.folder)
    assert_nowhere(secrets, [], folder)  # Slurm itself keeps the environment that sbatch was given
    assert not raylets(slurm)
    assert not any(Path(session).exists() for session in sessions)


@pytest.mark.slow
@pytest.mark.long
def test_a_job_of_unlike_nodes_saves_when_it_is_cancelled(slurm, tmp_path):
    folder, scratch = tmp_path / "it's $here", tmp_path / ("long" * 25)
    scratch.mkdir()
    settings = ["main.devices_per_node=[2, 1]", "main.labels.site=here", KEYED]
    compile_into(folder, "tiny_sft", ENDLESS, *settings)
    variables = {"TMPDIR": scratch, "JUDGE_API_KEY": KEY, "RAY_AUTH_MODE": "disabled"}
    job = slurm.submit("slurm.sh", "--out", "run", cwd=folder, **variables)
    slurm.wait(job, lambda _: steps_done(folder / "run"))
    assert len(list(scratch.glob("distrl-spill-*"))) == 2
    cancel_and_check(slurm, job, folder, KEY)
    assert not list(scratch.glob("distrl-*"))
    assert not (slurm.home / ".ray").exists()
    assert {path.parent.name for path in folder.glob("run/logs/slurm-*/*/raylet.out")} == {"first", "second"}


@pytest.mark.long
def test_the_demo_learns_as_on_one_device_across_a_cancel(slurm, tmp_path):
    alone = distrl("run", SPECS / "sums.dsl", "--out", tmp_path / "alone", timeout=1800)  # it also fetches the model
    assert alone.returncode == 0, alone.stderr
    folder = tmp_path / "launch"
    compile_into(folder, "sums", "local.nodes=2", "actor.parallel.dp=2")
    job = slurm.submit("slurm.sh", "--out", "run", cwd=folder, HF_HOME=HF_HOME)
    slurm.wait(job, lambda _: steps_done(folder / "run") >= 5)
    cancel_and_check(slurm, job, folder)
    job = slurm.submit("slurm.sh", "--out", "run", cwd=folder, HF_HOME=HF_HOME)
    assert slurm.wait(job, is_over, 1800)["JobState"] == "COMPLETED"
    assert "resuming after step" in (folder / f"slurm-{job}.out").read_text()
    assert_learned_sums(folder / "run")
    assert_same_results(lines_of(folder / "run"), lines_of(tmp_path / "alone"), tolerance=1e-3)


@pytest.mark.long
def test_preemption_and_a_time_limit_requeue_the_job_and_lose_no_step(slurm, tmp_path):
    run = tmp_path / "run"
    compile_into(tmp_path, "tiny_sft", ENDLESS, "main.nodes=2")
    job = slurm.submit("slurm.sh", "--out", "run", cwd=tmp_path)

    def await_requeue(count):
        slurm.wait(job, lambda it: (it["JobState"], it["Restarts"]) == ("PENDING", str(count)))
        done = steps_done(run)
        assert saved_step(run) == done
        slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now", "TimeLimit=60")
        return done

    slurm.wait(job, lambda _: steps_done(run))
    slurm.submit("--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    preempted = await_requeue(1)
    record = slurm.wait(job, lambda _: steps_done(run) > preempted)
    elapsed = time.time() - datetime.fromisoformat(record["StartTime"]).timestamp()
    slurm.run("scontrol", "update", f"JobId={job}", f"TimeLimit={math.ceil((elapsed + 60) / 60)}")
    timed_out = await_requeue(2)
    compile_into(tmp_path, "tiny_sft", f"tiny_sft.steps={timed_out + 2}", "main.nodes=2")
    assert slurm.wait(job, is_over)["JobState"] == "COMPLETED"
    output = (tmp_path / f"slurm-{job}.out").read_text()
    assert all(f"resuming after step {step}\n" in output for step in (preempted, timed_out))
    lines, steps = lines_of(run), preempted + 3
    assert [line["step"] for line in lines] == list(range(1, timed_out + 3))
    distrl("run", SPECS / "tiny_sft.dsl", "--out", tmp_path / "alone", *set_flags(f"tiny_sft.steps={steps}"))
    assert_same_results(lines[:steps], lines_of(tmp_path / "alone"), tolerance=1e-3)


@pytest.mark.long
def test_a_failed_node_requeues_the_job_which_resumes_from_a_timed_checkpoint(slurm, tmp_path):
    run, settings = tmp_path / "run", ["main.nodes=2", "tiny_sft.checkpoint.every=2s"]
    compile_into(tmp_path, "tiny_sft", ENDLESS, *settings)
    job = slurm.submit("slurm.sh", "--out", "run", cwd=tmp_path)
    output = Path(slurm.wait(job, lambda _: saved_step(run))["StdOut"])
    slurm.nodes[1].run("ip", "link", "set", "wire", "down")
    slurm.wait(job, lambda _: "No answer from second" in output.read_text())
    saved, steps = saved_step(run), steps_done(run) + 2
    compile_into(tmp_path, "tiny_sft", f"tiny_sft.steps={steps}", *settings)
    slurm.run("scontrol", "update", "NodeName=second", "State=DOWN", "Reason=silent")  # as `SlurmdTimeout` would
    slurm.wait(job, lambda it: (it["JobState"], it["Restarts"]) == ("PENDING", "1"))
    slurm.reboot(slurm.nodes[1])
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert slurm.wait(job, is_over)["JobState"] == "COMPLETED"
    assert f"resuming after step {saved}\n" in output.read_text()
    distrl("run", SPECS / "tiny_sft.dsl", "--out", tmp_path / "alone", *set_flags(f"tiny_sft.steps={steps}"))
    assert_same_results(lines_of(run), lines_of(tmp_path / "alone"), tolerance=1e-3)
