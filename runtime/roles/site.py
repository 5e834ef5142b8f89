"""Keeps on its node whatever a worker says, when the worker meets data that `stays_on` a pool.

Batches stay in their node's object store anyway. Errors, prints and other small results would go to the driver.
"""

import inspect
import os
import re
import sys
import traceback
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from numbers import Real
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import Tensor

from distrl.compiler.plan.roles import Symbol
from distrl.runtime.batch import Batch
from distrl.runtime.errors import InputError, RewardError, RunError
from distrl.runtime.user_code import load_symbol
from distrl.runtime.workers.compat import session_folder
from distrl.runtime.workers.failures import kind_of, lost_peer
from distrl.runtime.workers.shipping import local_symbol
from distrl.runtime.workers.worker import Worker, build_worker


class SiteWorker(Worker):
    """Stands in for another worker. `methods` are those that meet rows; None is all, and the constructor too."""

    def __init__(
        self,
        worker: str | Symbol,
        kwargs: Mapping[str, Any],
        methods: Collection[str] | None,
        files: Collection[str],
        reported: Collection[str] = (),
    ) -> None:
        self._methods, self._files, self._is_users = methods, files, isinstance(worker, Symbol)
        self._reported = reported  # the methods whose results the driver fetches
        self._log = _divert_output()
        build = partial(
            build_worker,
            load_symbol(local_symbol(worker)) if isinstance(worker, Symbol) else resolve_name(worker),
            (),
            kwargs,
            rank=self.rank,
            local_rank=self.local_rank,
            parallel=self.parallel,
            device=self.device,
            host=self.host,
            store_address=self.store_address,
            colocated=self._colocated,
        )
        with self._withholding("__init__"):
            self._worker = build()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._worker, name)
        return partial(self._call, name, found) if self._meets_rows(name) else found

    def close(self) -> Any:
        return self._call("close", self._worker.close) if isinstance(self._worker, Worker) else None

    def _meets_rows(self, method: str) -> bool:
        return self._methods is None or method in self._methods

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._withholding(name):
            result = method(*args, **kwargs)
        return self._awaited(name, result) if inspect.isawaitable(result) else self._checked(name, result)

    async def _awaited(self, name: str, pending: Awaitable[Any]) -> Any:
        with self._withholding(name):
            result = await pending
        return self._checked(name, result)

    def _checked(self, name: str, result: Any) -> Any:
        stays = isinstance(result, Batch) and name not in self._reported
        if not self._is_users or result is None or stays or _is_metrics(result):
            return result
        raise InputError(
            f"`{name}` returned a {type(result).__name__}, which would reach the driver. "
            "A worker that reads data with `stays_on` must return a Batch, or as metrics a dict of numbers"
        )

    @contextmanager
    def _withholding(self, method: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # a cancelled task and a panic in Rust are no `Exception`
            if isinstance(error, GeneratorExit) or not self._meets_rows(method):
                raise
            traceback.print_exception(error)
            sys.stderr.flush()
            raise self._stand_in(error) from None

    def _stand_in(self, error: BaseException) -> RunError:
        """Has the error's name and kind, by which the driver decides on a restart, and the place in a data file."""
        name, kind, echo = type(error).__name__, kind_of(error), lost_peer(error)
        places = (re.search(rf"{_pattern_of(file)}(, (row|line) \d+)?", str(error)) for file in self._files)
        place = next((f" at {found[0]}" for found in places if found), "")
        role = re.match(r"(reward|environment) `\w+`: ", str(error)) if isinstance(error, RewardError) else None
        what = "Connection closed by a peer" if echo else f"{role[0] if role else ''}{name}{place}"
        bases = {"input": (InputError,), "out_of_memory": (RunError, MemoryError)}.get(kind, (RunError, RuntimeError))
        stand_in: RunError = type(name, bases, {})(
            f"{what}. The message could quote data that stays there, so it is in {self._log} on {self.host}"
        )
        return stand_in


def _pattern_of(path: str) -> str:
    """That of a file's name, or of those in a folder or a glob."""
    return re.escape(re.split(r"[*?]", path)[0]) + r"(?:[^\s,]*(?=, (?:row|line) \d))?"


def _is_metrics(result: Any) -> bool:
    return isinstance(result, Mapping) and all(
        isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1) for value in result.values()
    )


@cache
def _divert_output() -> Path:
    """Ray sends its workers' own log files to the head node, and leaves a file of another name alone."""
    log = (session_folder() / "logs" / f"site-{os.getpid()}.log").resolve()
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
        stream.flush()
        os.dup2(descriptor, number)
    os.close(descriptor)
    return log
