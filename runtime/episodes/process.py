"""A generator's end of one process that plays episodes. Threads move its messages, so that no decoding waits."""

import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from queue import SimpleQueue
from typing import Any

from distrl.runtime.episodes.protocol import Fault, Setup
from distrl.runtime.user_code import is_users
from distrl.runtime.workers import prints
from distrl.runtime.workers.child_output import ChildOutput

_START = "from distrl.runtime.episodes.child import main; main()"
_LOOK_SECONDS = 0.5
_CLOSE_SECONDS = 12.0  # a little more than it allows itself
_FRAMES_SHOWN = 8


class PlayerProcess:
    def __init__(self, name: str, rank: int, setup: Setup, post: Callable[["PlayerProcess", Any], None]) -> None:
        """`post` gets each of its messages, and None once it has ended."""
        self.rank, self.is_loaded = rank, False
        self._output, self._outbox = ChildOutput(name, rank), SimpleQueue[object]()
        self._connection, theirs = Pipe()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        printed, handles = self._output.theirs if prints.is_tapped() else None, (theirs.fileno(), self._stacks.fileno())
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-c", _START, *map(str, handles)],
            pass_fds=handles,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
            start_new_session=True,  # its own children end with it, and Ctrl-C leaves it to finish the step
        )
        theirs.close()
        self.send(setup)
        self._threads = [
            threading.Thread(target=self._write, daemon=True),
            threading.Thread(target=self._read, args=(post,), daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: object) -> None:
        """None asks it to close its episodes and end."""
        self._outbox.put(message)

    def death(self, timeout: float) -> Fault:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._stacks.seek(0)
        dump, code = self._stacks.read().decode(errors="replace"), self._process.returncode or 0
        what = (
            f"crashed its process (signal {-code}: {signal.strsignal(-code)})"
            if code < 0
            else f"ended its process (exit code {code})"
        )
        if dump.startswith("Timeout"):
            what = f"held up its whole process for more than {timeout:g} s"
        frames = [it for it in dump.splitlines() if it.startswith('  File "') and is_users(it.split('"')[1])]
        detail = "\n".join(["It was at (most recent call last):", *reversed(frames[:_FRAMES_SHOWN])]) if frames else ""
        return Fault(what=f"it {what}", detail=detail, outcome="")

    def close(self) -> None:
        self.send(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS if self.is_loaded else 0)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for thread in self._threads:
            thread.join()
        self._output.close()
        self._connection.close()
        self._stacks.close()

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)
            self._connection.send(None)

    def _read(self, post: Callable[["PlayerProcess", Any], None]) -> None:
        watched = select.poll()
        for each in (self._connection, self._output):
            watched.register(each.fileno(), select.POLLIN)
        with suppress(EOFError, OSError):
            # A process that it forked may hold the connection open.
            while (ready := dict(watched.poll(1000 * _LOOK_SECONDS))) or self._process.poll() is None:
                if self._output.fileno() in ready:
                    self._output.pass_on()
                if self._connection.fileno() in ready:
                    post(self, self._connection.recv())
        post(self, None)
