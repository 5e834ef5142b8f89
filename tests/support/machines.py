"""Machines on a private switch. Each has its own network, host name, /etc/hosts and processes, as a pod does."""

import os
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.support.commands import BIN, survivors
from tests.support.namespace import OFFLINE, entering, loopback_only

_HOLD = ["bash", "-c", "echo ready; read -r _"]


class Machine:
    def __init__(self, name, address, init, hosts_file):
        self.name, self.address, self.hosts_file, self._init = name, address, hosts_file, init
        self.environment = OFFLINE | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_WAIT_POLICY": "PASSIVE"}

    def start(self, *command, variables=None, **options):
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--mount", "--uts", "--pid", "--"]
        environment = self.environment | {name: str(value) for name, value in (variables or {}).items()}
        return subprocess.Popen([*enter, *map(str, command)], env=environment, text=True, **options)

    def run(self, *command, timeout=600, variables=None):
        process = self.start(*command, variables=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output, _ = process.communicate(timeout=timeout)
        assert process.returncode == 0, output
        return output

    def processes(self):
        namespace, found = os.readlink(f"/proc/{self._init.pid}/ns/pid"), []
        for process in psutil.Process().children(recursive=True):
            with suppress(OSError):
                found += [process] if os.readlink(f"/proc/{process.pid}/ns/pid") == namespace else []
        return found

    def kill_processes(self):
        doomed = [process for process in self.processes() if process != self._init]
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert not survivors(doomed)


@contextmanager
def machines(folder, *names):
    """Each knows the others by name. Its own name stands for a loopback address, as on Debian."""
    if os.geteuid():
        pytest.skip("needs root, to make namespaces")
    addresses = {name: f"10.8.0.{number}" for number, name in enumerate(names, 1)}
    with ExitStack() as stack:

        def hold(command):
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline()
            return psutil.Process(holder.pid)

        def configure(process, *lines):
            subprocess.run([*entering(process.pid), "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)

        switch = hold(loopback_only(_HOLD))
        configure(switch, "link add hub up type bridge")
        made = []
        for number, (name, address) in enumerate(addresses.items()):
            private = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "--"]
            [init] = hold([*private, *_HOLD]).children()
            port = f"port{number}"
            configure(switch, f"link add {port} up master hub type veth peer name wire netns {init.pid}")
            configure(init, "link set lo up", f"address add {address}/24 dev wire", "link set wire up")
            hosts_file = folder / f"{name}.hosts"
            known = {"localhost": "127.0.0.1", **addresses, name: "127.0.1.1"}
            hosts_file.write_text("".join(f"{it} {host}\n" for host, it in known.items()))
            made.append(Machine(name, address, init, hosts_file))
            made[-1].run("sh", "-c", 'hostname "$0" && mount --bind "$1" /etc/hosts', name, hosts_file)
        yield made
