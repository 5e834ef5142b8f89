"""The run's log of what the user's code prints, on whichever node."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain, count
from os.path import lexists
from pathlib import Path

from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import WorkerRole
from distrl.runtime.executor.backend import WorkerSpec
from distrl.runtime.executor.observer import Observer
from distrl.runtime.files import begins, shown
from distrl.runtime.workers.prints import Voice

_HEADING = "# what the user's code printed in the start of "
_POLL_SECONDS = 0.25
_LAST_SECONDS = 5.0


def voice_of(plan: Plan, group: str, spec: WorkerSpec) -> Voice:
    role = group.removesuffix(".state")  # the keeper of a worker's state calls that worker's methods
    return Voice(role, isinstance(plan.roles.get(role), WorkerRole), spec.confinement is not None)


@contextmanager
def logging_prints(logs: Path, collect: Callable[[], list[str]], observer: Observer) -> Iterator[None]:
    """It works on a thread, so that lines arrive during a call that hangs, and a lost cluster holds nothing up."""
    log, ended = _Log(logs, observer), threading.Event()

    def keep_writing() -> None:
        is_last = False
        while not is_last:
            is_last = ended.wait(_POLL_SECONDS)
            with suppress(Exception):  # the run itself tells of a cluster that is out of reach
                log.write("".join(collect()))

    thread = threading.Thread(target=keep_writing, name="print log", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_LAST_SECONDS)


class _Log:
    """Neither the file nor the console's note exists until something is printed."""

    def __init__(self, logs: Path, observer: Observer) -> None:
        paths = (logs / name for name in chain(["prints.log"], (f"prints-{number}.log" for number in count(2))))
        self._path = next(path for path in paths if not lexists(path) or begins(path, _HEADING.encode()))
        self._heading = f"{_HEADING}{datetime.now().astimezone().isoformat(timespec='seconds')}\n"
        self._observer, self._has_failed = observer, False

    def write(self, text: str) -> None:
        if not text:
            return
        try:
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(self._heading + text)
        except OSError as error:
            if not self._has_failed:
                self._observer.warn(f"what your code prints cannot be written to {self._path}: {error.strerror}")
            self._has_failed = True
            return
        if self._heading:
            self._heading = ""
            self._observer.note(f"what your code prints is in {shown(self._path)}")
