"""The store on which a set's processes meet, hosted for them as torchrun's agent does."""

import ctypes
import os
import platform
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from torch._C._distributed_c10d import TCPStore


def host_store(host: str) -> TCPStore:
    """On that address alone: a store that torch binds itself listens on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096)
    port = listener.getsockname()[1]
    with _without_dns(host):
        return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def reach_store(host: str, port: int) -> TCPStore:
    with _without_dns(host):
        return TCPStore(host, port, is_master=False, wait_for_workers=False)


def interface_of(address: str) -> str | None:
    return next((name for name, held in psutil.net_if_addrs().items() if address in {it.address for it in held}), None)


@contextmanager
def _without_dns(host: str) -> Iterator[None]:
    """torch asks the DNS server for the name of 127.0.0.1, only to log it, and never again once that has failed.

    So the first such question gets no attempts, and fails without a packet.
    """
    if host != "127.0.0.1" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.__res_init()
    libc.__res_state.restype = ctypes.POINTER(ctypes.c_int)
    resolver = libc.__res_state()  # this thread's `_res`, whose second field is the number of attempts
    attempts, resolver[1] = resolver[1], 0
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:  # for torch's warning about it
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        resolver[1] = attempts


class StoreQueue:
    """Texts that any rank posts and one collects. It has a connection of its own, which no other wait blocks."""

    def __init__(self, host: str, port: int, name: str) -> None:
        self._store, self._name, self._taken = reach_store(host, port), name, 0

    def post(self, text: str) -> None:
        key = f"{self._name}/{self._store.add(self._name, 1)}"
        self._store.set(key, text.encode(errors="backslashreplace").decode())
        self._store.check([key])  # `set` does not wait for the store

    def collect(self) -> list[str]:
        texts = []
        while self._store.check([key := f"{self._name}/{self._taken + 1}"]):
            texts.append(self._store.get(key).decode())
            self._store.delete_key(key)
            self._taken += 1
        return texts
