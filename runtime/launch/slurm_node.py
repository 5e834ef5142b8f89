"""A Slurm step's task: keeps a Ray node until its standard input closes, and reports events on its standard output.

Slurm signals a step's task or, at some sites, all of its descendants. Ray must outlive that signal for the run to
save, so it belongs to a detached process. That one also ends when Slurm kills the step, which closes its input.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from distrl.runtime.launch.allocation import AllocatedNode
from distrl.runtime.launch.network import route_to

JOINED, SIGNALLED = "joined", "signalled"


def _keep_ray(node: AllocatedNode, logs: Path | None, listen: str | None, join: str, events: int) -> None:
    from distrl.runtime.workers.head import running_node, wait_for_end

    if logs is None:
        logs = Path(tempfile.mkdtemp(prefix="distrl-logs-", dir="/tmp"))  # TMPDIR may be a shared disk
        print(f"The logs of {node.name} stay on that node, in {logs}", file=sys.stderr, flush=True)
    logs.mkdir(parents=True, exist_ok=True)
    place = (
        {"node_ip_address": listen, "gcs_server_port": int(os.environ.get("RAY_PORT", 0))}
        if listen
        else {"node_ip_address": route_to(join.rpartition(":")[0].strip("[]")), "gcs_address": join}
    )
    offer = {"num_cpus": node.cpus, "num_gpus": node.gpus, "labels": node.labels}
    with running_node(logs, include_log_monitor=False, **place, **offer) as ray_node:
        os.write(events, f"{JOINED} {ray_node.gcs_address}\n".encode())
        wait_for_end(ray_node)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("node", type=lambda text: AllocatedNode(**json.loads(text)))
    parser.add_argument("--logs", type=Path)
    parser.add_argument("--listen", help="the head's own address")
    parser.add_argument("--join", help="the head's address and port, on other nodes")
    arguments = parser.parse_args()
    events = os.dup(1)
    os.dup2(2, 1)

    def report_signal(*_: object) -> None:
        with suppress(OSError):
            os.write(events, f"{SIGNALLED}\n".encode())

    signal.signal(signal.SIGTERM, report_signal)
    ended, alive = os.pipe()
    if os.fork():
        os.close(alive)
        os.wait()
        os.read(ended, 1)
        return
    os.setsid()
    if os.fork():
        os._exit(0)
    _keep_ray(arguments.node, arguments.logs, arguments.listen, arguments.join, events)


if __name__ == "__main__":
    main()
