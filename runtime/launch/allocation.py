"""What Slurm says of the job that this process is in."""

import math
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distrl.runtime.errors import RunError


@dataclass(frozen=True, kw_only=True)
class AllocatedNode:
    name: str
    component: int | None  # of a heterogeneous job
    cpus: int
    gpus: int
    labels: dict[str, str]
    holds_data: bool


@dataclass(frozen=True, kw_only=True)
class JobTiming:
    running: bool
    preempted: bool
    start: float
    end: float

    def stop_at(self, grace: float) -> float:
        """A short job still works for three quarters of its time."""
        return self.end - min(grace, (self.end - self.start) / 4)


def allocated_nodes(groups: Sequence[dict[str, Any]]) -> list[AllocatedNode]:
    """`groups` has, for each component of the job, what its nodes offer to Ray."""
    nodes = []
    for index, group in enumerate(groups):
        component = index if len(groups) > 1 else None
        suffix = "" if component is None else f"_HET_GROUP_{component}"
        names = _scontrol("show", "hostnames", os.environ[f"SLURM_JOB_NODELIST{suffix}"]).split()
        counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ[f"SLURM_JOB_CPUS_PER_NODE{suffix}"])  # 72(x2),36
        cpus = [int(count) for count, repeats in counts for _ in range(int(repeats or 1))]
        nodes += [
            AllocatedNode(name=name, component=component, cpus=it, **group)
            for name, it in zip(names, cpus, strict=True)
        ]
    return nodes


def node_address(name: str) -> str:
    """A node's name in Slurm need not be a host's name."""
    return _field(_scontrol("show", "node", name), "NodeAddr")


def job_timing() -> JobTiming:
    job = _scontrol("show", "job", os.environ["SLURM_JOB_ID"])
    start, end = (_field(job, name) for name in ("StartTime", "EndTime"))
    return JobTiming(
        running=_field(job, "JobState") == "RUNNING",
        preempted=_field(job, "PreemptTime").isdecimal(),
        start=float(start) if start.isdecimal() else 0,
        end=float(end) if end.isdecimal() else math.inf,
    )


def requeue() -> None:
    _scontrol("requeue", os.environ["SLURM_JOB_ID"])


def _field(record: str, name: str) -> str:
    found = re.search(rf"\s{name}=(\S+)", record)
    return found[1] if found else ""


def _scontrol(*arguments: str) -> str:
    environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    done = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        raise RunError(f"`scontrol {' '.join(arguments)}` failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout
