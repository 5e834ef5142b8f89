"""A real Slurm cluster: a controller and two nodes, each a machine of its own. Its daemons and jobs end with it."""

import os
import re
import secrets
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.machines import machines

_CONFIGURATION = """\
ClusterName=tests
SlurmctldHost=controller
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
NodeName=first CPUs=3 RealMemory=4000 Features=clinic
NodeName=second CPUs=3 RealMemory=4000
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, controller, nodes, folder):
        self.folder, self.nodes, self._controller = folder, nodes, controller
        self.home = folder / "home"
        self.home.mkdir()
        for machine in (controller, *nodes):
            machine.environment |= {"SLURM_CONF": str(folder / "slurm.conf"), "HOME": str(self.home)}
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "log-file": "log", "seed-file": "seed"}
        controller.run("munged", "--force", *(f"--{option}={folder}/munge.{it}" for option, it in files.items()))
        controller.run("slurmctld")
        for node in nodes:
            node.run("slurmd", "-N", node.name)

    def run(self, *command, cwd="/", **variables):
        return self._controller.run("env", f"--chdir={cwd}", *command, timeout=90, variables=variables).strip()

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

    def reboot(self, node):
        node.kill_processes()
        node.run("ip", "link", "set", "wire", "up")
        node.run("slurmd", "-c", "-N", node.name)
        self.run("scontrol", "update", f"NodeName={node.name}", "State=RESUME")

    def processes(self):
        return [process for node in self.nodes for process in node.processes()]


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
        with machines(folder, "controller", "first", "second") as (controller, *nodes):
            yield Slurm(controller, nodes, folder)
