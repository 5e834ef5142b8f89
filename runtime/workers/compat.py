"""The patches of Ray and the uses of its private parts, each with its reason. They are why its version is bound."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.state import available_resources_per_node, jobs
from ray._private.utils import get_num_cpus
from ray._raylet import AuthenticationTokenLoader, Config, setproctitle  # type: ignore[attr-defined]
from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]


class RayNode(Node):
    """`ray start` has no way to leave the API server out."""

    def start_api_server(self, *args: Any, **kwargs: Any) -> None:
        """That process probes cloud metadata addresses, even with the dashboard and usage statistics off."""

    def has_died(self) -> bool:
        dead = self.dead_processes()  # type: ignore[no-untyped-call]
        return any(kind in ("gcs_server", "raylet") for kind, _ in dead)


def start_node(head: bool, **settings: Any) -> RayNode:
    """With these `RayParams`. The caller ends its processes, and has made the token."""
    ensure_token_if_auth_enabled(create_token_if_missing=False)
    params = RayParams(no_monitor=True, include_dashboard=False, **settings)
    return RayNode(params, head=head, shutdown_at_exit=False, spawn_reaper=False)


@contextmanager
def patched_init() -> Iterator[None]:
    """Around `ray.init`."""
    with (
        # Ray would swap a loopback address for the one that routes to a public DNS server.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Under `uv run` it would upload the working folder.
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # It would print its own account of each death, which is in its logs and in our error.
        patch("ray._private.worker.listen_error_messages", lambda *_: None),
    ):
        yield


def reload_settings() -> None:
    """Ray reads `RAY_AUTH_MODE` once, as it is imported."""
    Config.initialize("")


def forget_token() -> None:
    """Ray keeps the first token that it reads, which may be an earlier cluster's."""
    AuthenticationTokenLoader.instance().reset_cache()


def has_token() -> bool:
    """Ray's error does not tell a missing token from a wrong one."""
    return bool(AuthenticationTokenLoader.instance().has_token(ignore_auth_mode=True))


def free_resources() -> dict[str, dict[str, float]]:
    """By node id. The public API gives the cluster's total, or needs the API server."""
    return dict(available_resources_per_node())


def running_drivers() -> dict[int, str]:
    """Command lines by process id. The public API needs the API server."""
    return {job["DriverPid"]: job["Entrypoint"] for job in jobs() if not job["IsDead"]}


def is_dead(actor: Any) -> bool:
    """The public way is a call, which waits behind those that the actor is in."""
    return bool(actor._get_local_state() == ActorTableData.DEAD)


def session_folder() -> Path:
    """Inside a worker, Ray's folder on its node."""
    node: Any = ray._private.worker._global_node
    return Path(node.get_session_dir_path())


def cpu_limit() -> int:
    """A container's quota, which `os` does not know."""
    return int(get_num_cpus(override_docker_cpu_warning=True))


def set_process_title(title: str) -> None:
    """With the copy of setproctitle that Ray brings."""
    setproctitle(title)


def set_default_group_timeout(timeout: timedelta) -> None:
    """Of torch, for the groups that the user's workers make: a peer's healthy call can outlast its default."""
    from torch.distributed import distributed_c10d  # the program that keeps a node does without torch

    vars(distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
