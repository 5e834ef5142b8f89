"""A real Slurm cluster of two nodes, in namespaces of its own. Its daemons and jobs all end with it."""

import os
import re
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.commands import BIN
from tests.support.namespace import OFFLINE, loopback_only

_CONFIGURATION = """\
ClusterName=tests
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=2,sched_interval=2,batch_sched_delay=0
SelectType=select/cons_tres
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MpiDefault=none
TaskPlugin=task/none
# It signals every descendant of a step, which is the hardest case for a job that wants to save.
ProctrackType=proctrack/linuxproc
KillWait=120
NodeName=first NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=3 RealMemory=4000 Features=clinic
NodeName=second NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=3 RealMemory=4000
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
_DAEMONS = """\
set -e
cd "$1"
hostname localhost
ip address add 127.0.0.2/8 dev lo  # else glibc takes IPv4 as not configured, and resolves no name
munged --force --key-file="$1/munge.key" --socket="$1/munge.socket" --pid-file="$1/munge.pid" \\
    --log-file="$1/munge.log" --seed-file="$1/munge.seed"
slurmctld
slurmd -N first
slurmd -N second
echo started
read -r _
"""


class Slurm:
    def __init__(self, init, folder):
        self.folder, self._init = folder, init
        self.home = folder / "home"
        self.home.mkdir()
        self.environment = OFFLINE | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "SLURM_CONF": str(folder / "slurm.conf"),
            "HOME": str(self.home),
            "OMP_WAIT_POLICY": "PASSIVE",
        }

    def run(self, *command, cwd="/", **variables):
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--mount", "--uts", "--pid", f"--wdns={cwd}", "--"]
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        done = subprocess.run([*enter, *map(str, command)], capture_output=True, text=True, env=environment, timeout=90)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, **settings):
        return self.run("sbatch", "--parsable", *arguments, **settings)

    def job(self, number):
        """Of a heterogeneous job, the first component."""
        record = self.run("scontrol", "show", "job", "--oneliner", number).splitlines()[0]
        return dict(re.findall(r"(\w+)=(\S*)", record))

    def wait(self, number, condition, seconds=900):
        """Until the condition holds of the job's record, which it must before the job is over."""
        deadline = time.monotonic() + seconds
        while not condition(job := self.job(number)):
            output = Path(job["StdOut"])
            assert not is_over(job), output.read_text()
            assert time.monotonic() < deadline, output.read_text() if output.exists() else job
            time.sleep(0.5)
        return job

    def processes(self):
        return self._init.children(recursive=True)


def is_over(job):
    return job["JobState"] not in ("PENDING", "RUNNING", "COMPLETING", "REQUEUED")


@contextmanager
def slurm_cluster():
    if os.geteuid() or not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        pytest.skip("needs root, and Slurm: apt-get install slurmctld slurmd slurm-client munge")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        for part in ("state", "spool-first", "spool-second"):
            (folder / part).mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(64))
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
        private = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child", "--"]
        command = loopback_only([*private, "bash", "-c", _DAEMONS, "bash", folder])
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as daemons:
            assert daemons.stdout.readline() == "started\n"
            [init] = psutil.Process(daemons.pid).children()
            yield Slurm(init, folder)
