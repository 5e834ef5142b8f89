"""The result of a call, which other calls accept before it exists."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ray.exceptions import ObjectLostError

from distrl.runtime.errors import RunError
from distrl.runtime.workers.calls import DEFAULT_TIMEOUT, Call
from distrl.runtime.workers.dispatch import is_source
from distrl.runtime.workers.messages import ResultReader, fetched
from distrl.runtime.workers.packing import Placeholder
from distrl.runtime.workers.trace import Timing


class Future(Placeholder):
    """A batch stays on the nodes that made it, while this object and their processes last."""

    def __init__(self, call: Call, reader: ResultReader, label: str) -> None:
        self.call, self.reader, self.label = call, reader, label

    def __repr__(self) -> str:
        return f"Future({self.call})"

    def __reduce__(self) -> Any:
        raise TypeError(f"{self} can be an argument of a group's method, and cannot be sent anywhere else")

    def select(self, columns: Iterable[str]) -> "Future":
        """Only these columns will travel."""
        names = (columns,) if isinstance(columns, str) else tuple(columns)
        return Future(self.call, replace(self.reader, columns=names), self.label)

    def lazy(self) -> "Future":
        """The reader gets a RowSource of all rows, whatever the dispatch mode, and fetches those that it wants."""
        return Future(self.call, replace(self.reader, lazy=True), self.label)

    def done(self) -> bool:
        """Whether the call has succeeded or failed."""
        if not self.call.done:
            self.call.processes.monitor.collect()
        return self.call.done

    def wait(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Waits for success, and fetches nothing."""
        self.call.processes.monitor.finish(self.call, timeout)

    def get(self, timeout: float = DEFAULT_TIMEOUT) -> Any:
        try:
            value = self._value(timeout)
            return value if self.reader.lazy else fetched(value)
        except ObjectLostError:
            self.call.processes.monitor.any_done([], 0)  # raises the death, if that is the reason
            raise RunError(f"the result of `{self.call}` was lost with the process that held it") from None

    def rows(self, timeout: float = DEFAULT_TIMEOUT) -> int:
        """How many rows the resulting batch has, without fetching any."""
        value = self._value(timeout)
        if not is_source(value):
            raise RunError(f"the result of `{self.call}` is not a batch")
        return len(value)

    @property
    def timings(self) -> list[Timing]:
        """Of the ranks that have finished."""
        group, known = self.call.group, self.call.processes.known
        return [
            Timing(group, self.label, rank, known[rank].host, it.pid, it.start, it.end, it.spans, it.profile)
            for rank, it in sorted(self.call.replies.items())
            if it.pid
        ]

    @property
    def seconds(self) -> float:
        """From the first rank's start to the last one's end."""
        timings = self.timings
        return max((it.end for it in timings), default=0) - min((it.start for it in timings), default=0)

    def check_readable(self) -> None:
        call = self.call
        if call.processes.closed and (call.missing or any(reply.result.in_store for reply in call.replies.values())):
            raise RunError(f"the result of `{call}` is gone: get it before its pool or processes close")

    def _value(self, timeout: float) -> Any:
        self.wait(timeout)
        self.check_readable()
        return self.reader.value([self.call.replies[rank] for rank in self.call.references])


def wait(futures: Iterable[Future], timeout: float = DEFAULT_TIMEOUT) -> list[Future]:
    """The futures that are done, as soon as there is one; none after `timeout`.

    Raises the first failure among all of this driver's calls and processes.
    """
    futures = list(futures)
    if futures:
        futures[0].call.processes.monitor.any_done([future.call for future in futures], timeout)
    return [future for future in futures if future.call.done]
