"""Takes what the user's code prints in this process, and posts it to the driver line by line, with role and rank."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TextIO

from distrl.runtime import user_code
from distrl.runtime.redaction import redacted

_POST_SECONDS = 0.2
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class Voice:
    """How to treat what is printed during a worker's calls."""

    role: str
    is_users: bool = False  # else only the user's functions that it calls count
    confined: bool = False  # it meets data that stays on its site


class Lines:
    """Joins pieces of text into lines, so that neither a label nor a secret is cut in two."""

    def __init__(self, role: str, rank: int) -> None:
        self._label, self._open = f"[{role} rank {rank}]", list[str]()

    def write(self, text: str) -> None:
        with _lock:
            *whole, rest = _LINE_END.split(text)
            if whole:
                whole[0], self._open = "".join([*self._open, whole[0]]), []
                if _tap:
                    _tap.take(self._label, whole)
            self._open += [rest] if rest else []

    def end(self) -> None:
        if self._open:
            self.write("\n")


class Tap:
    """One for a process. `home` says where its own output goes, and with `echo` that gets every line too."""

    def __init__(self, rank: int, post: Callable[[str], None], home: str, echo: bool) -> None:
        global _tap
        self._rank, self._post, self._home, self._echo = rank, post, home, echo
        self._voices: dict[str, tuple[Voice, Lines]] = {}  # by group
        self._calling: str | None = None
        self._waiting: list[str] = []
        self._kept: set[str] | None = None  # in a confined process, the labels whose lines have stayed
        self._posting, self._closed = threading.Lock(), threading.Event()
        self._own, self._pid = sys.stdout, os.getpid()
        _tap, sys.stdout, sys.stderr = self, _Tapped(sys.stdout, self), _Tapped(sys.stderr, self)
        threading.Thread(target=self._keep_posting, name="prints", daemon=True).start()

    def add(self, group: str, voice: Voice) -> None:
        """One confined worker confines the process, since the others could reach its rows."""
        if self._kept is None or not self._voices:
            self._kept = set() if voice.confined else None
        self._voices = self._voices | {group: (voice, Lines(voice.role, self._rank))}  # other threads read it

    def remove(self, group: str) -> None:
        self._voices = {name: it for name, it in self._voices.items() if name != group}

    def close(self) -> None:
        """From now on all output passes through."""
        global _tap
        _tap, self._voices = None, {}
        self._closed.set()

    @contextmanager
    def calling(self, group: str) -> Iterator[None]:
        """The lines are posted before the call's result or error can reach the driver."""
        self._calling = group
        try:
            yield
        finally:
            self._calling = None
            for _, lines in self._voices.values():
                lines.end()
            self._post_waiting()

    def speaker(self) -> Lines | None:
        if os.getpid() != self._pid:  # a fork has no thread that posts, and may have inherited a held lock
            return None
        thread, voices = threading.current_thread(), self._voices
        # Our own threads are daemons, and the watchdog must reach the console even while the user's function hangs.
        if not thread.daemon and (called := voices.get(self._calling or "")):
            voice, lines = called
            if voice.is_users or user_code.is_running():
                return lines
        if thread is threading.main_thread():
            return None
        return next((lines for voice, lines in voices.values() if voice.is_users), None)

    def take(self, label: str, lines: list[str]) -> None:
        text = "".join(f"{label} {redacted(line)}\n" for line in lines)
        if self._echo or self._kept is not None:
            self._own.write(text.encode(errors="backslashreplace").decode())
            self._own.flush()
        if self._kept is None:
            self._waiting.append(text)
        elif label not in self._kept:
            self._kept.add(label)
            self._waiting.append(f"{label} its prints could quote data that stays there, so they are in {self._home}\n")

    def _post_waiting(self) -> None:
        with self._posting:
            with _lock:
                text, self._waiting = "".join(self._waiting), []
            if text:
                with suppress(Exception):  # the driver is out of reach, which the call itself will show
                    self._post(text)

    def _keep_posting(self) -> None:
        while not self._closed.wait(_POST_SECONDS):
            self._post_waiting()


class _Tapped:
    def __init__(self, stream: TextIO | Any, tap: Tap) -> None:
        self._stream, self._tap = stream, tap

    def write(self, text: str) -> int:
        (self._tap.speaker() or self._stream).write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


_tap: Tap | None = None
_lock = threading.RLock()


def is_tapped() -> bool:
    """False outside a run, where prints go to the terminal."""
    return _tap is not None
