"""Keeps a second run out of a folder at a URL. Its holder rewrites it every few seconds, so no clocks need agree."""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distrl.runtime.errors import InputError, RunError
from distrl.runtime.remote_runs import RemoteRun

BEAT_SECONDS = 5.0
_LEASE = ".lock"
_MISSED_BEATS = 4  # after which a run is taken for dead


class Lease:
    def __init__(self, remote: RemoteRun) -> None:
        self._remote, self.id, self.is_lost = remote, secrets.token_hex(8), False
        self._stopped, self._writing = threading.Event(), threading.Lock()

    def take(self, earlier: str | None, warn: Callable[[str], None]) -> tuple[bool, bool]:
        """Whether the run with the `earlier` id held it last, and whether its last holder never gave it up."""
        found = self._read()
        was_ours = bool(found) and found["id"] == earlier
        if found and not was_ours:
            patience = _MISSED_BEATS * BEAT_SECONDS
            warn(f"{found['holder']} has not left {self._remote.url}; waiting {patience:.0f} s for a sign of it")
            for _ in range(_MISSED_BEATS):
                time.sleep(BEAT_SECONDS)
                if self._read() not in (found, {}):
                    raise InputError(f"another run is writing into {self._remote.url} ({found['holder']})")
        self.id = earlier if earlier and was_ours else self.id
        self._write()
        threading.Thread(target=self._beat, daemon=True).start()
        return was_ours, bool(found)

    def confirm(self) -> None:
        self.is_lost |= self._read().get("id", self.id) != self.id
        self.require()

    def require(self) -> None:
        if self.is_lost:
            raise InputError(f"another run has taken over {self._remote.url}")

    def stop(self) -> None:
        self._stopped.set()

    def release(self) -> None:
        with self._writing:
            self.stop()
            self._remote.remove([_LEASE])

    def _beat(self) -> None:
        while not self._stopped.wait(BEAT_SECONDS):
            with self._writing, suppress(RunError):
                if not self._stopped.is_set():
                    self.confirm()
                    self._write()

    def _write(self) -> None:
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        self._remote.write(_LEASE, json.dumps({"id": self.id, "holder": holder, "beat": time.time()}).encode())

    def _read(self) -> dict[str, Any]:
        """Empty for the lock of a folder that was copied there from a disk."""
        with suppress(ValueError, KeyError, TypeError):
            found = json.loads(self._remote.read(_LEASE) or b"")
            return {key: found[key] for key in ("id", "holder", "beat")}
        return {}
