"""Two Ray nodes, each in a network namespace of its own, and a cable between them that keeps a copy of all packets."""

import json
import os
import select
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from socket import recv_fds, socketpair

from distrl.runtime.workers.embedded import RAY_ENVIRONMENT
from tests.support.namespace import loopback_only
from tests.support.ray_cluster import _NODE, cluster_environment

CLOUD, EDGE = "10.9.0.1", "10.9.0.2"

# Makes the cable's end in this namespace, hands it over, and keeps the namespace alive.
_HOLDER = """
import fcntl, os, socket, struct, subprocess, sys
end = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(end, 0x400454CA, struct.pack("16sH", b"cable", 0x1001))  # TUNSETIFF: bare IP packets
subprocess.run(["ip", "address", "add", sys.argv[1] + "/24", "dev", "cable"], check=True)
subprocess.run(["ip", "link", "set", "cable", "mtu", "60000", "txqueuelen", "10000", "up"], check=True)
for folder in sys.argv[3:]:
    subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
socket.send_fds(socket.socket(fileno=int(sys.argv[2])), [b"."], [end])
sys.stdin.read()
"""


class Site:
    def __init__(self, address, private, stack):
        """Each folder in `private` is empty here, and what is written in it stays here."""
        ours, theirs = map(stack.enter_context, socketpair())
        holder = ["unshare", "--mount", "--", sys.executable, "-c", _HOLDER, address, theirs.fileno(), *private]
        self._holder = subprocess.Popen(loopback_only(holder), stdin=subprocess.PIPE, pass_fds=[theirs.fileno()])
        stack.enter_context(self._holder)
        theirs.close()
        (self.cable_end,) = recv_fds(ours, 1, 1)[1]
        stack.callback(os.close, self.cable_end)
        self.address, self._stack = address, stack

    def path(self, path):
        """Where this process finds what the site has at `path`."""
        return type(path)(f"/proc/{self._holder.pid}/root{path}")

    def run(self, *command, timeout=240):
        return subprocess.run(self._inside(command), capture_output=True, text=True, timeout=timeout)

    def start_ray(self, **settings):
        """With Ray's log monitor, as `ray start` has it."""
        settings |= {"node_ip_address": self.address, "num_cpus": 8, "num_gpus": 0, "object_store_memory": 2**28}
        command = self._inside([sys.executable, "-c", _NODE, json.dumps(settings | {"include_log_monitor": True})])
        environment = os.environ | RAY_ENVIRONMENT
        node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        address = self._stack.enter_context(node).stdout.readline().strip()
        assert address, "a Ray node did not start"
        return address

    def _inside(self, command):
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--mount", *user, "--"]
        return [*cluster_environment(), *enter, *map(str, command)]


class Cable:
    def __init__(self, first, second, stack):
        self._packets, self._stop = [], threading.Event()
        carrier = threading.Thread(target=self._carry, args=({first: second, second: first},))
        carrier.start()
        stack.callback(carrier.join)
        stack.callback(self._stop.set)

    def take(self):
        """All that has crossed since the last call, with each TCP stream's bytes joined in order."""
        packets, self._packets = self._packets, []
        streams, others = defaultdict(dict), []
        for packet in packets:
            if packet[0] >> 4 == 4 and packet[9] == 6:
                segment = packet[4 * (packet[0] & 15) :]
                if payload := segment[4 * (segment[12] >> 4) :]:
                    streams[packet[12:20] + segment[:4]].setdefault(segment[4:8], payload)
            else:
                others.append(packet)
        return b"".join([*(b"".join(stream.values()) for stream in streams.values()), *others])

    def _carry(self, other_end):
        while not self._stop.is_set():
            for end in select.select(list(other_end), [], [], 0.1)[0]:
                self._packets.append(packet := os.read(end, 2**16))
                os.write(other_end[end], packet)


@contextmanager
def two_sites(private):
    """The cloud, which is Ray's head, the edge, the cable, and Ray's address."""
    with ExitStack() as stack:
        cloud, edge = Site(CLOUD, private, stack), Site(EDGE, private, stack)
        cable = Cable(cloud.cable_end, edge.cable_end, stack)
        address = cloud.start_ray(labels={"site": "cloud"})
        edge.start_ray(labels={"site": "clinic"}, gcs_address=address)
        yield cloud, edge, cable, address
