"""Calls a reward as a run's child process does, but in this one, where `print` and `breakpoint()` have the terminal."""

import math
import pickle
import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, cast

from distrl.compiler.plan.roles import RewardRole
from distrl.runtime.errors import InputError
from distrl.runtime.rewards.child import LOAD, SAVE, RewardCall, Server
from distrl.runtime.rewards.results import Outcome, RewardFailure

_CONCURRENT_CALLS = 128  # as in a run
_USER_LEFT = ("raised KeyboardInterrupt", "raised BdbQuit")


class InProcess:
    """No `timeout` ends a call, since its author may be at a breakpoint."""

    def __init__(self, name: str, role: RewardRole) -> None:
        self._server = Server(cast(Connection, self), name, replace(role, timeout=math.inf))
        self.convention = self._server.convention
        self.state: bytes | None = None  # what the next call starts from
        self.slowest = 0.0  # seconds
        self._held: bytes | None = None
        self._answers: dict[int, Any] = {}

    def run(self, calls: Sequence[tuple[int, dict[str, Any]]]) -> Generator[tuple[int, Outcome], None, None]:
        if self.state and self._held is not self.state:
            self._exchange(RewardCall(LOAD, 0, self.state), "load_state_dict")
        self._held, failed = None, False
        pickled = [RewardCall(id, rows, pickle.dumps(arguments)) for id, (rows, arguments) in enumerate(calls)]
        size = _CONCURRENT_CALLS if self.convention.concurrent else 1
        for start in range(0, len(pickled), size):
            for id, outcome in self._serve(pickled[start : start + size]).items():
                failed |= isinstance(outcome, RewardFailure) or any(isinstance(it, RewardFailure) for it in outcome)
                yield id, outcome
        if self.convention.stateful and not failed:
            self.state = self._held = self._exchange(RewardCall(SAVE, 0, b""), "state_dict")

    def send(self, answer: tuple[int, Any]) -> None:
        """The server's end of its connection."""
        self._answers[answer[0]] = answer[1]

    def close(self) -> None:
        """There is no process to end."""

    def _serve(self, calls: list[RewardCall]) -> dict[int, Any]:
        self._answers, start = {}, time.monotonic()
        self._server.serve(calls)
        self.slowest = max(self.slowest, time.monotonic() - start)
        if any(isinstance(it, RewardFailure) and it.what in _USER_LEFT for it in self._answers.values()):
            raise KeyboardInterrupt  # neither to be tried again nor to get the `fallback`
        return self._answers

    def _exchange(self, call: RewardCall, method: str) -> bytes:
        answer = self._serve([call])[call.id]
        if isinstance(answer, RewardFailure):
            raise InputError(f"its `{method}` {answer.what}\n{answer.detail}".rstrip())
        return bytes(answer)
