"""Calls the user's code for one episode, so that neither its failure nor its slowness holds up another."""

import asyncio
import ctypes
import inspect
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from types import FrameType
from typing import Any

import psutil

from distrl.runtime.data.files import Record
from distrl.runtime.data.records import lookup
from distrl.runtime.episodes.protocol import Fault
from distrl.runtime.redaction import redacted
from distrl.runtime.rewards.conventions import as_annotated
from distrl.runtime.user_code import is_users, user_traceback

_GRACE_SECONDS = 0.05  # for a result that is on its way
_UNWIND_SECONDS = 5.0  # for the `finally` blocks of a call that is cancelled


class CallFailure(Exception):
    """`what` quotes no data. `told` is what the model may read of it."""

    timed_out = False

    def __init__(self, what: str, detail: str = "", told: str = "") -> None:
        super().__init__(what)
        self.what, self.detail, self.told = what, redacted(detail), redacted(told or what)

    def fault(self, outcome: str = "") -> Fault:
        return Fault(what=self.what, detail=self.detail, outcome=outcome)


class _Timeout(CallFailure):
    timed_out = True


class FunctionRunner:
    """Async functions share the process's loop. The others run on a thread of the episode's own."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._thread: threading.Thread | None = None
        self._work: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._busy: Future[Any] = Future()  # of the thread's latest call

    async def call(
        self, name: str, function: Callable[[], Any], since: Callable[[], float] | None = None, on_loop: bool = False
    ) -> Any:
        """The `timeout` counts from the start, or from the time that `since` gives."""
        began, task = time.monotonic(), asyncio.create_task(self._run(name, function, on_loop))
        try:
            while not task.done() and (left := (since() if since else began) + self._timeout - time.monotonic()) > 0:
                await asyncio.wait([task], timeout=left + _GRACE_SECONDS)
            if not task.done():
                raise _Timeout(
                    f"`{name}` did not return within the `timeout` of {self._timeout:g} s", _place(self._frames(task))
                )
        finally:
            if not task.done():
                frames = self._frames(task)
                self._abandon_thread()
                _kill_awaited(frames)
                task.cancel()
                await asyncio.wait([task], timeout=_UNWIND_SECONDS)
        value, failure = task.result()
        if failure:
            raise failure
        return value

    def close(self) -> None:
        self._work.put(None)

    async def _run(self, name: str, function: Callable[[], Any], on_loop: bool) -> tuple[Any, CallFailure | None]:
        """Even `SystemExit` must not reach the loop."""
        try:
            is_async = on_loop or inspect.iscoroutinefunction(function)
            result, error = (function(), None) if is_async else await asyncio.wrap_future(self._on_thread(function))
            if error:
                raise error
            return await result if inspect.isawaitable(result) else result, None
        except CallFailure as failure:
            return None, failure
        except BaseException as error:
            kind = type(error).__name__
            return None, CallFailure(f"`{name}` raised {kind}", user_traceback(error), f"{kind}: {error}")

    def _on_thread(self, function: Callable[[], Any]) -> Future[Any]:
        if self._thread is None:
            self._thread = threading.Thread(target=_serve, args=(self._work,), name="episode", daemon=True)
            self._thread.start()
        future: Future[Any] = Future()
        self._busy = future
        self._work.put((function, future))
        return future

    def _busy_thread(self) -> int | None:
        return self._thread.ident if self._thread and not self._busy.done() else None

    def _abandon_thread(self) -> None:
        """No thread can be killed, but a loop in Python ends at this exception."""
        if ident := self._busy_thread():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(SystemExit))
            self.close()
            self._thread, self._work = None, SimpleQueue()

    def _frames(self, task: asyncio.Task[Any]) -> list[tuple[FrameType, int]]:
        top = sys._current_frames().get(self._busy_thread() or 0)
        frames = [*traceback.walk_stack(top)][::-1] if top else []
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            awaited = awaited.cr_await
        return frames


def _place(frames: list[tuple[FrameType, int]]) -> str:
    own = traceback.StackSummary.extract(it for it in frames if is_users(it[0].f_code.co_filename))
    return "".join(["It was at (most recent call last):\n", *own.format()]).rstrip() if own else ""


def _kill_awaited(frames: list[tuple[FrameType, int]]) -> None:
    """A process that the call waits for would run on, and may be a model's endless loop."""
    for owner in (frame.f_locals.get("self") for frame, _ in frames):
        if isinstance(owner, subprocess.Popen | asyncio.subprocess.Process) and owner.returncode is None:
            with suppress(psutil.Error):
                for process in [(child := psutil.Process(owner.pid)), *child.children(recursive=True)]:
                    process.kill()


def _serve(work: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    while item := work.get():
        function, future = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result((function(), None))
            except BaseException as error:  # as a value, since asyncio's futures refuse a `StopIteration`
                future.set_result((None, error))


def named(function: Callable[..., Any], offered: Record, any_keyword: Collection[str] = ()) -> Record:
    """The offered values that it names. Its `**kwargs` take those of `any_keyword`."""
    parameters = inspect.signature(function).parameters
    takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
    return {name: it for name, it in offered.items() if name in parameters or (takes_any and name in any_keyword)}


def with_columns(function: Callable[..., Any], record: Record, given: Record) -> Callable[[], Any]:
    """Gives it the row's columns that it names, or with `**kwargs` all. A column `seed` goes before ours."""
    columns = named(function, record, record)
    for name, parameter in inspect.signature(function).parameters.items():
        if (value := lookup(record, name)) is not None:
            columns[name] = as_annotated(value, parameter.annotation)
        elif parameter.default is not parameter.empty:
            columns.pop(name, None)
    return partial(function, **given | columns | {name: it for name, it in given.items() if name != "seed"})
