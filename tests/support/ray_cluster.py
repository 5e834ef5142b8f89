"""A real Ray cluster of several nodes, in a network namespace of its own. Drivers run in there as programs."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from distrl.runtime.workers.embedded import RAY_ENVIRONMENT
from tests.support.namespace import OFFLINE, entering, loopback_only

ROOT = Path(__file__).parents[2]

_NODE = """
import json, os, sys
from distrl.runtime.workers.head import running_node
answer = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
with running_node(**json.loads(sys.argv[1])) as node:
    print(node.gcs_address, file=answer, flush=True)
    sys.stdin.read()
"""


@cache
def token_file():
    """One token serves all the clusters of a test session."""
    file = tempfile.NamedTemporaryFile("w", buffering=1)  # noqa: SIM115
    print(secrets.token_hex(32), file=file)
    return file


def cluster_environment():
    """The start of a command that has the clusters' token."""
    settings = OFFLINE | {"RAY_AUTH_TOKEN_PATH": token_file().name}
    return ["env", "--unset=RAY_AUTH_TOKEN", *(f"{name}={value}" for name, value in settings.items())]


@dataclass
class RayNode:
    address: str  # any private address, such as 10.0.0.2
    cpus: int = 8
    gpus: int = 0  # declared to Ray; none need exist
    labels: dict = field(default_factory=dict)
    hidden: tuple = ()  # folders that are empty on this node


class RayCluster:
    def __init__(self, namespace_pid, stack):
        self._enter, self._stack, self._nodes = entering(namespace_pid), stack, {}
        self.address = None

    def command(self, command):
        """The command, where it can reach the cluster."""
        return [*cluster_environment(), *self._enter, *map(str, command)]

    def run(self, command, timeout=180, cwd=ROOT):
        return subprocess.run(self.command(command), capture_output=True, text=True, timeout=timeout, cwd=cwd)

    def add(self, *nodes):
        started = [self._start(node) for node in nodes]
        for process in started:
            address = process.stdout.readline().strip()
            assert address, "a Ray node did not start"
            self.address = self.address or address

    def lose(self, address):
        """Kills every process of that node."""
        self._nodes[address].stdin.close()
        self._nodes[address].wait(30)

    def _start(self, node):
        self.run(["ip", "address", "replace", f"{node.address}/32", "dev", "lo"]).check_returncode()
        settings = {
            "node_ip_address": node.address,
            "num_cpus": node.cpus,
            "num_gpus": node.gpus,
            "labels": node.labels,
            "object_store_memory": 512 * 2**20,
            "include_log_monitor": False,
            **({"gcs_address": self.address} if self.address else {}),
        }
        command = [sys.executable, "-c", _NODE, json.dumps(settings)]
        for folder in node.hidden:
            hide = 'mount -t tmpfs none "$0" && exec "$@"'
            command = ["unshare", "--mount", "--", "sh", "-c", hide, folder, *command]
        environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        environment |= RAY_ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
        pipe = subprocess.PIPE
        process = subprocess.Popen(self.command(command), stdin=pipe, stdout=pipe, text=True, env=environment, cwd="/")
        self._nodes[node.address] = self._stack.enter_context(process)
        return process


@contextmanager
def ray_cluster(head, *others):
    """Drivers join the head node, where Ray puts them."""
    with ExitStack() as stack:
        holding = loopback_only(["sh", "-c", "echo ready && exec cat"])
        holder = stack.enter_context(subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        holder.stdout.readline()
        cluster = RayCluster(holder.pid, stack)
        cluster.add(head)
        cluster.add(*others)
        yield cluster
