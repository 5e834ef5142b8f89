"""This driver's connection to Ray."""

import atexit
import logging
import os
import re
import secrets
import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import ray
from ray.exceptions import AuthenticationError, GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrl.runtime.errors import RunError
from distrl.runtime.workers import compat, registry
from distrl.runtime.workers.calls import Monitor
from distrl.runtime.workers.embedded import EmbeddedRay
from distrl.runtime.workers.nodes import Node, address_order
from distrl.runtime.workers.shipping import Bundle, read_bundles

NAMESPACE = "distrl"
_ANSWER_SECONDS = 10
_LOST_NODE_SECONDS = 2
_PROBE_SECONDS = 120
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int


class Cluster:
    def __init__(self, embedded: EmbeddedRay | None, ending: ExitStack) -> None:
        self._embedded, self._ending = embedded, ending
        self.monitor = Monitor()
        self.bundles: dict[str, Bundle] = {}
        self.prints_key = f"prints/{secrets.token_hex(8)}"

    @property
    def embedded(self) -> bool:
        return self._embedded is not None

    @property
    def closed(self) -> bool:
        return self is not _current

    def has_ended(self, within: float = 0) -> bool:
        """Whether an embedded Ray has died, or does within these seconds. A call to it would then hang."""
        return self._embedded is not None and self._embedded.has_ended(within)

    def nodes(self) -> list[Node]:
        free = compat.free_resources()
        nodes = [
            Node(
                id=node["NodeID"],
                address=node["NodeManagerAddress"],
                labels=node["Labels"],
                cpus=node["Resources"].get("CPU", 0),
                gpus=int(node["Resources"].get("GPU", 0)),
                free_cpus=free.get(node["NodeID"], {}).get("CPU", 0),
                free_gpus=int(free.get(node["NodeID"], {}).get("GPU", 0)),
                memory_bytes=int(sum(node["Resources"].get(kind, 0) for kind in ("memory", "object_store_memory"))),
            )
            for node in ray.nodes()
            if node["Alive"]
        ]
        return sorted(nodes, key=address_order)

    def answering_nodes(self, address: str) -> dict[str, bool]:
        """By id, whether each node at this address takes a connection. Ray lists a lost node as alive for a while."""
        nodes = [node for node in ray.nodes() if node["NodeManagerAddress"] == address and node["Alive"]]
        return {node["NodeID"]: _answers(address, node["NodeManagerPort"]) for node in nodes}

    def gpu(self, labels: Mapping[str, str] | None = None) -> Gpu | None:
        """The GPU of the first node that has one free, and these labels."""
        nodes = [node for node in self.nodes() if node.gpus and node.has(labels or {})]
        node = min(nodes, key=lambda node: not node.free_gpus, default=None)
        if node is None:
            return None
        strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
        # The process ends after one call, and its CUDA context with it.
        probe = ray.remote(num_cpus=0, num_gpus=1, max_calls=1)(_describe_gpu).options(scheduling_strategy=strategy)
        try:
            return Gpu(*ray.get(probe.remote(), timeout=_PROBE_SECONDS))
        except GetTimeoutError:
            raise RunError(f"no GPU of node {node.address} came free within {_PROBE_SECONDS} s") from None
        except RayError as error:
            cause = getattr(error, "cause", error)
            raise RunError(f"Ray lists a GPU on node {node.address}, but torch cannot use it: {cause}") from None

    def ship(self, files: Iterable[str | Path]) -> None:
        """Makes these Python files, and the neighbours that they import, available to all workers."""
        changed = {file: it for file, it in read_bundles(files).items() if self.bundles.get(file) != it}
        self.bundles |= changed
        for processes in self.monitor.watched if changed else ():
            processes.install(changed)

    def collect_prints(self) -> list[str]:
        """What the user's code has printed since the last time. Any one thread may ask."""
        return [] if self.has_ended() else registry.collect(self.prints_key)

    def stop_runs(self) -> None:
        """Sends SIGTERM to each `distrl run` on the head node, and waits until it has saved and left."""
        terminate = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(_terminate)
        ray.get([terminate.remote(pid) for pid in _running_drivers()])
        while _running_drivers():
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """Ends all that is not detached."""
        global _current
        if self.closed:
            return
        atexit.unregister(self.close)
        try:
            for processes in list(self.monitor.watched):
                if not processes.detached and not self.embedded:
                    processes.close()
        finally:
            _current = None
            self.monitor.close()
            with self._ending:
                ray.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_current: Cluster | None = None


def connect(address: str | None = None, logs: Path | str | None = None, ship: Iterable[str | Path] = ()) -> Cluster:
    """Joins the Ray cluster at `address`, or starts one on this machine.

    With `logs`, what workers print stays in Ray's log files, which an embedded Ray writes into that folder.
    """
    global _current
    if address is not None and address != "auto":
        _check_reachable(address)
    if _current or ray.is_initialized():
        raise RunError("this process is already connected to Ray; close that connection first")
    bundles = read_bundles(ship)
    embedded = None
    with ExitStack() as ending:
        if address is None:
            ending.enter_context(_new_token())
            embedded = EmbeddedRay(Path(logs) if logs else None)
            ending.callback(embedded.stop)
            address = embedded.address
        _join(address, show_output=logs is None)
        _current = Cluster(embedded, ending.pop_all())
    _current.bundles = bundles
    atexit.register(_current.close)
    return _current


def current() -> Cluster:
    return _current or connect()


@contextmanager
def _new_token() -> Iterator[None]:
    """A token for one embedded Ray, in the environment alone. The user's own settings are for other clusters."""
    settings = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    earlier = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    compat.reload_settings()
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(earlier)
        compat.reload_settings()


def _check_reachable(address: str) -> None:
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise RunError(f"`{address}` is not the address of a Ray head node: give HOST:PORT or `auto`")
    try:
        # Ray itself would keep trying for minutes.
        socket.create_connection((host.strip("[]"), int(port)), timeout=_ANSWER_SECONDS).close()
    except OSError as error:
        raise RunError(f"no Ray cluster answers at {address}: {error}") from None


def _join(address: str, show_output: bool) -> None:
    on_terminate = signal.getsignal(signal.SIGTERM)
    compat.forget_token()
    try:
        with compat.patched_init():
            ray.init(address, namespace=NAMESPACE, log_to_driver=show_output, logging_level=logging.ERROR)
    except AuthenticationError as error:
        raise RunError(f"cannot join the Ray cluster at {address}: {_token_problem(error)}") from None
    except (ConnectionError, RuntimeError, RayError) as error:
        advice = "The driver must run on one of its nodes, with the same versions of Ray and Python."
        raise RunError(f"cannot join the Ray cluster at {address}: {error.__cause__ or error}\n{advice}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler exits at once


def _token_problem(error: AuthenticationError) -> str:
    variables = [name for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH") if os.environ.get(name)]
    source = variables[0] if variables else "~/.ray/auth_token"
    advice = (
        "Give the cluster's token in RAY_AUTH_TOKEN, in a file that RAY_AUTH_TOKEN_PATH names, or in "
        "~/.ray/auth_token. `ray get-auth-token` prints it on the head node. "
        "For a cluster without authentication, set RAY_AUTH_MODE=disabled."
    )
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return f"it wants a token, but RAY_AUTH_MODE is `disabled` here. Unset that.\n{advice}"
    try:
        found = compat.has_token()
    except AuthenticationError:
        return f"{source} gives no token: {error}"
    return f"it does not accept the token from {source}.\n{advice}" if found else f"there is no token here.\n{advice}"


def _running_drivers() -> list[int]:
    return [pid for pid, command in compat.running_drivers().items() if re.search(r"distrl\W* run ", command)]


def _terminate(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)


def _answers(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), _LOST_NODE_SECONDS):
        return True
    return False


def _describe_gpu() -> tuple[str, int]:
    import torch

    properties = torch.cuda.get_device_properties(0)
    return properties.name, properties.total_memory
