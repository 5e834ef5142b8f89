"""Runs a reward's calls on its child processes, and replaces those that hang or die."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from math import ceil
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from distrl.compiler.plan.roles import RewardRole
from distrl.runtime import progress, redaction
from distrl.runtime.errors import InputError
from distrl.runtime.rewards.child import LOAD, SAVE, SHOW_STACK, RewardCall, timed_out
from distrl.runtime.rewards.conventions import Convention
from distrl.runtime.rewards.results import Outcome, RewardFailure
from distrl.runtime.workers import prints
from distrl.runtime.workers.child_output import ChildOutput

_IMPORT_SECONDS = 300.0  # the file may load a model of its own
_CONCURRENT_CALLS = 128  # of an async function, in one process
_CANCEL_SECONDS = 1.0  # an async call gets this long to end itself, which spares its process
_BEAT_SECONDS = 1.0  # a child has its own deadline, so waiting for it is no hang of the run
_START = "from distrl.runtime.rewards.child import main; main()"


class _Child:
    def __init__(self, name: str, role: RewardRole, rank: int) -> None:
        self.rank, self.output = rank, ChildOutput(name, rank)
        printed = self.output.theirs if prints.is_tapped() else None
        self.connection, theirs = Pipe()
        their_lifeline, self._lifeline = os.pipe()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        handles = (theirs.fileno(), their_lifeline, self._stacks.fileno())
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-c", _START, *map(str, handles)],
            pass_fds=handles,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
            start_new_session=True,  # its own children end with it, and Ctrl-C leaves it to finish the step
        )
        theirs.close()
        os.close(their_lifeline)
        self.connection.send((name, role, redaction.known()))
        self.state: bytes | None = None  # what its reward holds, where that is known
        self.calls: dict[int, RewardCall] = {}
        self.deadline = 0.0

    def wait_until_loaded(self, role: RewardRole) -> Convention:
        seconds = max(role.timeout, _IMPORT_SECONDS)
        deadline = time.monotonic() + seconds
        while self.connection not in wait([self.connection, self.output.fileno()], _BEAT_SECONDS):
            self.output.pass_on()
            progress.advance()
            if time.monotonic() > deadline:
                raise InputError(f"its file took over {seconds:g} s to import\n{self.stack()}")
        self.output.pass_on(ended=True)
        try:
            answer: Convention | InputError = self.connection.recv()
        except (EOFError, ConnectionError):
            raise InputError(f"its file {self.death().what} while it was imported") from None
        if isinstance(answer, InputError):
            raise answer
        return answer

    def death(self) -> RewardFailure:
        stack = self.stack()
        code = self._process.returncode
        if code is not None and code < 0:
            return RewardFailure(f"crashed its process (signal {-code}: {signal.strsignal(-code)})", stack)
        return RewardFailure(f"ended its process (exit code {code})", stack)

    @property
    def was_killed(self) -> bool:
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)

    def stack(self) -> str:
        """Where the user's code is, or was when it crashed. This ends the process."""
        with suppress(subprocess.TimeoutExpired):
            self._process.send_signal(SHOW_STACK)
            self._process.wait(timeout=1)
        self._stacks.seek(0)
        frames = [line for line in self._stacks.read().decode().splitlines() if line.startswith("  File ")]
        theirs = list(takewhile(lambda frame: str(Path(__file__).with_name("child.py")) not in frame, frames))
        return "\n".join(["It was at (most recent call last):", *reversed(theirs)]) if theirs else ""

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.output.close()
        self.connection.close()
        self._stacks.close()
        os.close(self._lifeline)


class RewardProcesses:
    def __init__(self, name: str, role: RewardRole) -> None:
        self._name, self._role = name, role
        self._children: list[_Child] = []
        self.state: bytes | None = None  # of a reward that has state: what its next call starts from
        self._start_missing()

    def run(self, calls: Sequence[tuple[int, dict[str, Any]]]) -> Generator[tuple[int, Outcome], None, None]:
        """Takes each call's row count and arguments, and yields its position and outcome as soon as it is known.

        The calls change a reward's state together or, if one of them fails, not at all.
        """
        self._calls = [RewardCall(id, rows, pickle.dumps(arguments)) for id, (rows, arguments) in enumerate(calls)]
        waiting = self._chunked(self._calls)
        self._killed: set[int] = set()
        self._failed = False
        try:
            while waiting or self._busy():
                self._dispatch(waiting)
                busy = self._busy()
                seconds = min(child.deadline for child in busy) - time.monotonic()
                outputs = [child.output.fileno() for child in self._children]
                wait([*(child.connection for child in busy), *outputs], min(seconds, _BEAT_SECONDS))
                for child in self._children:
                    child.output.pass_on()
                progress.advance()
                for child in busy:
                    yield from self._collect(child, waiting)
        finally:
            for child in self._busy():  # the caller has given up, and late answers must not reach its next run
                self._remove(child)

    def close(self) -> None:
        for child in list(self._children):
            self._remove(child)

    def _chunked(self, calls: list[RewardCall]) -> deque[list[RewardCall]]:
        if self.convention.stateful:
            return deque([[*calls, RewardCall(SAVE, 0, b"")]])
        share = ceil(len(calls) / self._role.workers)
        # Several chunks for each process even out calls of unequal length.
        size = max(1, min(share, _CONCURRENT_CALLS) if self.convention.concurrent else share // 8)
        return deque(calls[start : start + size] for start in range(0, len(calls), size))

    def _dispatch(self, waiting: deque[list[RewardCall]]) -> None:
        if not waiting:
            return
        self._start_missing()
        for child in self._children:
            # Only an idle child is sent anything, since writing to a stuck one could block past its deadline.
            if waiting and not child.calls:
                load = [RewardCall(LOAD, 0, self.state)] if self.state and child.state is not self.state else []
                child.calls, child.state = {call.id: call for call in [*load, *waiting.popleft()]}, None
                with suppress(ConnectionError):  # its death shows when we read
                    child.connection.send(list(child.calls.values()))
                self._renew(child)

    def _collect(self, child: _Child, waiting: deque[list[RewardCall]]) -> Iterator[tuple[int, Outcome]]:
        try:
            while child.calls and child.connection.poll():
                id, outcome = child.connection.recv()
                del child.calls[id]
                child.output.pass_on(ended=not child.calls)
                self._renew(child)
                yield from self._note(child, id, outcome)
            if not child.calls or time.monotonic() < child.deadline:
                return
            failure, killed = timed_out(self._role.timeout, child.stack()), False
        except (EOFError, ConnectionError):
            failure, killed = child.death(), child.was_killed
        first, *rest = child.calls.values()
        self._remove(child)
        if killed and first.id not in self._killed:  # perhaps from outside, and a fallback would change the result
            self._killed.add(first.id)
            # A state ends with its process, and with it the effect of the calls that were done.
            waiting.extendleft(self._chunked(self._calls) if self.convention.stateful else [[first, *rest]])
            return
        if rest and self.convention.concurrent:  # any of them may be at fault, so each runs again by itself
            waiting.extendleft([call] for call in reversed([first, *rest]))
            return
        if rest:
            waiting.appendleft(rest)
        yield from self._note(child, first.id, failure)

    def _note(self, child: _Child, id: int, outcome: Any) -> Iterator[tuple[int, Outcome]]:
        if id not in (LOAD, SAVE):
            self._failed |= isinstance(outcome, RewardFailure) or any(
                isinstance(each, RewardFailure) for each in outcome
            )
            yield id, outcome
        elif id == SAVE and self._failed:
            return
        elif isinstance(outcome, RewardFailure):
            method = "load_state_dict" if id == LOAD else "state_dict"
            raise InputError(f"its `{method}` {outcome.what}\n{outcome.detail}".rstrip())
        elif id == SAVE:
            self.state = child.state = outcome

    def _renew(self, child: _Child) -> None:
        child.deadline = time.monotonic() + self._role.timeout + (_CANCEL_SECONDS if self.convention.concurrent else 0)

    def _busy(self) -> list[_Child]:
        return [child for child in self._children if child.calls]

    def _start_missing(self) -> None:
        taken = {child.rank for child in self._children}
        started = [_Child(self._name, self._role, rank) for rank in range(self._role.workers) if rank not in taken]
        self._children += started
        try:
            for child in started:
                self.convention = child.wait_until_loaded(self._role)
        except BaseException:
            self.close()
            raise

    def _remove(self, child: _Child) -> None:
        self._children.remove(child)
        child.close()
