"""The preStop hook of a RayJob's pods: has the run save and stop, and keeps the pod until then.

Kubernetes ends the hook with the pod, at the latest after the pod's grace period.
"""

import argparse
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

from distrl.runtime.errors import RunError
from distrl.runtime.workers.cluster import connect


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, help="where to keep a copy of the pod's logs")
    logs = parser.parse_args().logs

    def keep_logs() -> None:
        if logs:
            source = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray/session_latest/logs")
            shutil.copytree(source, logs / socket.gethostname(), copy_function=shutil.copyfile, dirs_exist_ok=True)

    try:
        with connect(os.environ["RAY_ADDRESS"]) as cluster:
            cluster.stop_runs()
    except RunError:
        # A deleted job loses the head's DNS name at once, while the run may still be saving. The head's own hook
        # stops it, and Ray on this pod ends once the head has gone.
        try:
            keep_logs()
        finally:
            signal.pause()
    keep_logs()


if __name__ == "__main__":
    main()
