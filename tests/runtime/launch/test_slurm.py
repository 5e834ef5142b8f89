"""When a Slurm job stops and requeues. Slurm's commands and the driver are stand-ins; see also tests/compiler/emit."""

import json
import os
import subprocess
import sys
import time

import pytest

from distrl.compiler.plan.file import plan_to_json
from distrl.runtime.launch.allocation import JobTiming
from tests.support.runs import SPECS, plan_of

STAND_INS = {
    "scontrol": """
        case "$*" in
            "show hostnames"*) tr , '\\n' <<<"$3" ;;
            "show node"*) echo "NodeName=$3 NodeAddr=127.0.0.1" ;;
            "show job"*) cat job ;;
            requeue*) touch requeued ;;
        esac""",
    "srun": """
        echo "$*" >>steps
        [[ $* == *--nodelist=${BROKEN:-none}* ]] && exit 1
        echo joined 127.0.0.1:1
        until read -r -t 0.05; (( $? == 1 )); do
            [[ -e notice ]] && echo signalled
            [[ $* == *--nodelist=b* ]] && rm crash 2>/dev/null && exit 1
        done
        while [[ $* == *--nodelist=${SILENT:-none}* ]] && (( SECONDS < 60 )); do
            grep -q "No answer" output && touch noticed && break
            sleep 0.05
        done""",
    "distrl": """
        echo "$*" >driver
        trap '[[ $SAVES ]] && mkdir -p run/checkpoints/step-000002; exit 143' TERM
        eval "$DRIVER"
        while (( SECONDS < 60 )); do sleep 0.05; done""",
}
MAIN = "from distrl.runtime.launch import slurm; slurm._ASK_SECONDS = 0.1; slurm._END_SECONDS = 2; slurm.main()"
CANCEL = "sed -i s/RUNNING/COMPLETING/ job; kill $PPID"


def near_the_limit(seconds):
    return f'sed -i "s/EndTime=[0-9]*/EndTime=$((EPOCHSECONDS + {seconds}))/" job'


@pytest.fixture
def job(tmp_path):
    (tmp_path / "plan.json").write_text(plan_to_json(plan_of(SPECS / "tiny_sft.dsl")))
    (tmp_path / "run/checkpoints/step-000001").mkdir(parents=True)
    for name, code in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{code}\n")
        (tmp_path / name).chmod(0o755)

    def run(driver="", **variables):
        end = int(time.time() + 9000)
        (tmp_path / "job").write_text(f"JobId=7 JobState=RUNNING StartTime=1 EndTime={end} PreemptTime=None")
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "DRIVER": driver, "SAVES": "yes"}
        environment |= {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "a", "SLURM_JOB_NODELIST": "a,b,c"}
        environment |= {"SLURM_JOB_CPUS_PER_NODE": "72(x2),36"} | variables
        group = json.dumps({"gpus": 8, "labels": {}, "holds_data": "HOLDS" in variables})
        command = [sys.executable, "-c", MAIN, "plan.json", "--group", group]
        command += ["--grace=300", "--trace", "--out", "run"]
        with (tmp_path / "output").open("w") as output:
            done = subprocess.run(command, cwd=tmp_path, env=environment, stdout=output, stderr=output, timeout=120)
        return done.returncode, (tmp_path / "requeued").exists(), (tmp_path / "output").read_text()

    return run


def test_each_step_gets_its_whole_node_and_the_driver_s_status_is_the_job_s(job, tmp_path):
    assert job("exit 3")[:2] == (3, False)
    assert (tmp_path / "driver").read_text() == "run plan.json --out=run --trace --address 127.0.0.1:1\n"
    steps = sorted((tmp_path / "steps").read_text().splitlines())
    for step, name, cpus in zip(steps, "abc", (72, 72, 36), strict=True):
        wanted = {f"--nodelist={name}", f"--cpus-per-task={cpus}", "--gpus-per-node=8"}
        assert wanted | {f"--logs={tmp_path}/run/logs/slurm-7.0/{name}"} <= set(step.split())


def test_the_logs_of_a_node_that_holds_data_stay_on_it(job, tmp_path):
    assert job("exit 0", HOLDS="yes")[:2] == (0, False)
    assert "--logs" not in (tmp_path / "steps").read_text()


@pytest.mark.parametrize(
    ("driver", "requeued"),
    [
        (CANCEL, False),
        ("kill $PPID", False),
        ("sed -i s/=None/=5/ job; touch notice", True),
        (f"sed -i s/=None/=5/ job; {CANCEL}", False),
    ],
    ids=["cancelled", "signalled by hand", "preempted", "preempted and cancelled"],
)
def test_a_signal_saves_and_only_preemption_requeues(job, tmp_path, driver, requeued):
    assert job(driver)[:2] == (143, requeued)
    assert (tmp_path / "run/checkpoints/step-000002").exists()


def test_the_time_limit_requeues_a_job_that_has_saved(job):
    assert job(near_the_limit(200))[:2] == (143, True)


def test_a_step_that_outlasts_the_limit_is_requeued_from_an_earlier_checkpoint(job):
    slow = "until [[ -e requeued ]] || (( SECONDS > 60 )); do sleep 0.05; done; [[ -e requeued ]] && exit 143"
    driver = f"trap '' TERM; mkdir run/checkpoints/step-000002; {near_the_limit(1)}; {slow}; exit 1"
    assert job(driver)[:2] == (143, True)


def test_a_job_that_gets_no_further_is_not_requeued(job):
    status, requeued, output = job(near_the_limit(200), SAVES="")
    assert (status, requeued) == (143, False)
    assert "longer time limit" in output


def test_a_short_job_works_for_most_of_its_time():
    timing = JobTiming(running=True, preempted=False, start=1000, end=1240)
    assert (timing.stop_at(300), timing.stop_at(10)) == (1180, 1230)


def test_a_node_that_fails_to_start_is_named(job, tmp_path):
    status, _, output = job(BROKEN="c")
    assert status == 1
    assert "Ray ended on c as it started" in output
    assert not (tmp_path / "driver").exists()


def test_ray_is_started_again_on_a_node_where_it_dies(job):
    driver = "touch crash; until (( $(grep -c nodelist=b steps) == 2 )); do sleep 0.05; done; exit 0"
    assert job(driver)[0] == 0


def test_a_run_that_fails_with_a_node_keeps_the_job_until_slurm_notices(job, tmp_path):
    status, requeued, output = job("exit 1", SILENT="b")
    assert (status, requeued) == (1, False)
    assert "No answer from b." in output
    assert (tmp_path / "noticed").exists()
