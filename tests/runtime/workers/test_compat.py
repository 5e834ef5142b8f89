"""Each patch does its job. Where Ray's own way can be shown without harm, it is shown to need the patch."""

import os
import threading
from pathlib import Path

import psutil
import pytest
import ray
import torch.distributed as dist
from ray._private import ray_constants, services, worker
from ray._private.runtime_env import uv_runtime_env_hook

from distrl.runtime import Worker, dispatch, progress
from distrl.runtime.workers import compat

pytestmark = pytest.mark.slow


class Inside(Worker):
    @dispatch("rank_zero")
    def look(self):
        timeout = dist.distributed_c10d._get_default_timeout("gloo")
        return timeout, compat.session_folder(), compat.cpu_limit()


def test_a_loopback_address_is_kept(monkeypatch):
    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "the address of an outside route")
    assert services.resolve_ip_for_localhost("127.0.0.1") == "the address of an outside route"
    with compat.patched_init():
        assert services.resolve_ip_for_localhost("127.0.0.1") == "127.0.0.1"


def test_nothing_is_uploaded_under_uv(monkeypatch):
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "distrl"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda _: {"working_dir": "."})
    assert worker._maybe_modify_runtime_env({}, True) == {"working_dir": "."}
    with compat.patched_init():
        assert worker._maybe_modify_runtime_env({}, True) == {}


def test_no_thread_prints_rays_errors(pool):
    assert worker.global_worker.listener_thread.name == "ray_listen_error_messages"
    assert worker.global_worker.listener_thread not in threading.enumerate()


def test_no_api_server_runs(pool):
    programs = {Path(word).name for it in psutil.Process().children(recursive=True) for word in _words(it)}
    assert "gcs_server" in programs
    assert "dashboard.py" not in programs
    assert hasattr(compat.RayNode.__base__, "start_api_server")


@pytest.mark.long
def test_what_is_read_from_rays_private_state(pool, lone, make_group):
    timeout, session, cpus = make_group(Inside, lone).look().get()
    assert timeout == progress.PEER_TIMEOUT
    assert (session / "logs" / "raylet.out").exists()
    assert 1 <= cpus <= os.cpu_count()
    (node,) = ray.nodes()
    assert compat.free_resources().keys() == {node["NodeID"]}
    assert os.getpid() in compat.running_drivers()
    assert compat.has_token()
    assert not compat.is_dead(lone.hosts[0])


def _words(process):
    try:
        return process.cmdline()[:3]
    except psutil.Error:
        return []
