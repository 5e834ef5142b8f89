"""The embedded Ray, watched from outside its driver."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.namespace import loopback_only

pytestmark = pytest.mark.slow

DRIVER = """
import signal, sys, torch.distributed as dist
from distrl.runtime import Pool, Worker, WorkerGroup, dispatch

class Meeting(Worker):
    @dispatch("rank_zero")
    def meet(self):
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        dist.barrier()
        return "met"

signal.signal(signal.SIGINT, lambda *_: None)
signal.signal(signal.SIGTERM, lambda *_: None)
group = WorkerGroup(Pool(device="cpu"), Meeting)
print(group.meet().get(), flush=True)
for _ in sys.stdin:
    print(group.meet().get(), flush=True)
"""

TOKENS = """
import os, psutil
from distrl.runtime import connect

for _ in range(2):
    with connect():
        [server] = [it.environ() for it in psutil.Process().children(recursive=True) if it.name() == "gcs_server"]
        print(server["RAY_AUTH_MODE"], server["RAY_AUTH_TOKEN"])
print(os.environ["RAY_AUTH_MODE"], os.environ.get("RAY_AUTH_TOKEN"))
"""

# A route that leads nowhere, so that Ray finds an address other than loopback to prefer.
WITH_A_ROUTE = 'ip address add 192.0.2.1/32 dev lo && ip route add default dev lo src 192.0.2.1 && exec "$@"'


def start_driver(*wrapper):
    command = loopback_only(["sh", "-c", WITH_A_ROUTE, "sh", *wrapper, sys.executable, "-c", DRIVER])
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )


def test_it_binds_and_connects_to_loopback_alone_and_ends_with_its_driver(tmp_path, monkeypatch):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    log = tmp_path / "calls"
    driver = start_driver("strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg", "-o", log)
    # strace itself ends only when every process has.
    assert driver.communicate(timeout=180) == ("met\n", None)
    found = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', log.read_text())
    assert len(found) > 10
    assert {it for it in found if not ipaddress.ip_address(it.removeprefix("::ffff:")).is_loopback} == set()
    assert "htons(53)" not in log.read_text()


def test_it_makes_its_own_token_whatever_the_user_has_set(tmp_path, monkeypatch):
    for name, value in {"HOME": tmp_path, "RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN_PATH": tmp_path / "no"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    done = subprocess.run(loopback_only([sys.executable, "-c", TOKENS]), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    first, second, left = done.stdout.splitlines()
    assert re.fullmatch("token [0-9a-f]{64}", first)
    assert first != second
    assert left == "disabled None"
    assert not (tmp_path / ".ray").exists()


def test_signals_reach_the_driver_alone_and_killing_it_leaves_nothing(tmp_path, monkeypatch):
    scratch = tmp_path / ("long" * 25)  # too long for a socket's path
    monkeypatch.setenv("RAY_TMPDIR", str(scratch))
    with start_driver() as driver:
        try:
            assert driver.stdout.readline() == "met\n"
            descendants = psutil.Process(driver.pid).children(recursive=True)
            raylet = next(process for process in descendants if process.name() == "raylet")
            folder = next(Path(it.partition("=")[2]) for it in raylet.cmdline() if it.startswith("--temp_dir="))
            [spill] = scratch.glob("distrl-spill-*")
            assert f"--fallback_directory={spill}" in raylet.cmdline()
            for number in (signal.SIGINT, signal.SIGTERM):
                os.killpg(driver.pid, number)  # to the whole group, as a terminal does
            print(file=driver.stdin, flush=True)
            assert driver.stdout.readline() == "met\n"
            assert all(process.is_running() for process in descendants)
        finally:
            driver.kill()
    _, left = psutil.wait_procs(descendants, timeout=30)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []
    assert not folder.exists()
    assert not spill.exists()
