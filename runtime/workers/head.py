"""The program that keeps an embedded Ray: it starts one, and ends all of it when its standard input closes.

The kernel closes that pipe however the driver ends, so even `kill -9` leaves nothing behind.
"""

import ctypes
import os
import select
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from distrl.runtime.workers.compat import RayNode, start_node

# Ray's CPU count is only a label, and pools on one machine should never wait for it.
_DECLARED_CPUS = 4096
_PR_SET_CHILD_SUBREAPER = 36
_LOOK_SECONDS = 0.1


@contextmanager
def running_node(logs: Path | None = None, **settings: Any) -> Iterator[RayNode]:
    """A Ray node with these `RayParams`. Every descendant of this process ends with it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay our descendants
    # Not under TMPDIR: the path of a socket has at most 107 bytes.
    folder = Path(tempfile.mkdtemp(prefix="distrl-", dir="/tmp"))
    # Spilled objects can be large, so they go where the user has room.
    roomy = os.environ.get("RAY_object_spilling_directory") or os.environ.get("RAY_TMPDIR")  # noqa: SIM112
    spill = None
    try:
        if roomy:
            os.makedirs(roomy, exist_ok=True)
        spill = settings["object_spilling_directory"] = tempfile.mkdtemp(prefix="distrl-spill-", dir=roomy or None)
        head = "gcs_address" not in settings
        if head:
            # Ray would start an idle worker for each declared CPU.
            config = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
            settings |= {"session_name": "session", "_system_config": config}
        if logs:
            (folder / "session").mkdir()
            (folder / "session" / "logs").symlink_to(logs)
        yield start_node(head, temp_dir=str(folder), **settings)
    finally:
        _kill_descendants()
        for made in filter(None, (str(folder), spill)):
            shutil.rmtree(made, ignore_errors=True)


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):  # again, since one may just have forked
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


def wait_for_end(node: RayNode) -> None:
    """Until the standard input closes, or Ray dies."""
    while not select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
        if node.has_died():
            return


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray's processes must not hold the driver's pipe open
    logs = Path(sys.argv[1]) if sys.argv[1:] else None
    with running_node(logs, node_ip_address="127.0.0.1", num_cpus=_DECLARED_CPUS, include_log_monitor=not logs) as node:
        print(node.gcs_address, file=answer, flush=True)
        with answer:  # its end tells the driver that Ray is gone
            wait_for_end(node)


if __name__ == "__main__":
    main()
