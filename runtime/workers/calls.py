"""Follows every call of this driver, so that no wait outlasts a failure elsewhere."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from distrl.runtime.errors import RunError
from distrl.runtime.workers.failures import Failure, Kind, ProcessInfo, WaitTimeout, WorkerError, first_cause
from distrl.runtime.workers.messages import Reply
from distrl.runtime.workers.shipping import Bundle

DEFAULT_TIMEOUT = 1800.0
_TICK_SECONDS = 0.1
# How long a lost connection waits for the news of the death or the exception behind it.
_ECHO_SECONDS = 3.0
# How long a wait for one call goes on after another call has failed, which may be the reason that it hangs.
_PATIENCE_SECONDS = 1.0
_MOST_RANKS_NAMED = 8


class Watched(Protocol):
    """What is known here of a set of processes."""

    hosts: list[Any]
    known: list[ProcessInfo]
    death: Failure | None
    groups: list[str]
    key: str
    detached: bool
    pools: Any

    @property
    def title(self) -> str: ...

    @property
    def closed(self) -> bool: ...

    @property
    def monitor(self) -> "Monitor": ...

    def dead_rank(self) -> int | None: ...

    def note_pid(self, rank: int, pid: int | None) -> None: ...

    def silent(self) -> list[ProcessInfo]: ...

    def install(self, bundles: dict[str, Bundle]) -> None: ...

    def close(self) -> None: ...


class Call:
    def __init__(self, processes: Watched, group: str, method: str | None, references: dict[int, Any]) -> None:
        self.processes, self.group, self.method = processes, group, method
        self.references = references  # by rank
        self.replies: dict[int, Reply] = {}
        self.losses: dict[int, Failure] = {}  # ranks that cannot reply
        self.reported = False

    def __str__(self) -> str:
        return f"{self.group}.{self.method}" if self.method else self.group

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.references if rank not in self.replies and rank not in self.losses]

    @property
    def failure(self) -> Failure | None:
        return first_cause([*self.losses.values(), *(reply.failure for reply in self.replies.values())])

    @property
    def done(self) -> bool:
        return len(self.replies) == len(self.references) or self.failure is not None


class Monitor:
    """For one thread at a time."""

    def __init__(self) -> None:
        self.watched: list[Watched] = []
        self._pending: dict[Any, tuple[Call, int]] = {}
        self._unreported: list[Call] = []

    def follow(self, call: Call) -> Call:
        self._pending.update((reference, (call, rank)) for rank, reference in call.references.items())
        return call

    def forget(self, processes: Watched, group: str | None = None) -> None:
        """Nobody will hear of these calls' failures, except by asking for their results."""
        for call in [*self._unreported, *(call for call, _ in self._pending.values())]:
            if call.processes is processes and group in (None, call.group):
                call.reported = True
        self._unreported = [call for call in self._unreported if not call.reported]
        if group is None:
            self._pending = {key: it for key, it in self._pending.items() if it[0].processes is not processes}
            self.watched.remove(processes)

    def close(self) -> None:
        for processes in list(self.watched):
            self.forget(processes)

    def current_calls(self, processes: Watched) -> dict[int, Call]:
        """Each rank's oldest unfinished call, which it is in or waits to begin."""
        return {rank: call for call, rank in reversed(self._pending.values()) if call.processes is processes}

    def stuck(self, processes: Watched) -> bool:
        """Whether some ranks have failed in a call that others are still in, and may never leave."""
        self.collect()
        return any(call.processes is processes and call.failure for call, _ in self._pending.values())

    def collect(self) -> None:
        """Takes in the replies that have arrived."""
        if not self._pending:
            return
        ready, _ = ray.wait(list(self._pending), num_returns=len(self._pending), timeout=0)
        replies: dict[Any, Reply | bytes] = {}
        with suppress(RayError):  # together is faster, but does not tell which one is lost
            replies = dict(zip(ready, ray.get(ready), strict=True))
        for reference in ready:
            call, rank = self._pending[reference]
            try:
                reply = call.replies[rank] = Reply.opened(replies.get(reference) or ray.get(reference))
                call.processes.note_pid(rank, reply.pid)
                failed = reply.failure is not None and not reply.skipped
            except RayError as error:
                failed = self._note_loss(call, rank, error)
            del self._pending[reference]
            if failed and not call.reported and call not in self._unreported:
                self._unreported.append(call)

    def finish(self, call: Call, timeout: float) -> None:
        """Returns when the call has succeeded."""
        start = time.monotonic()
        while not call.done:
            self._block([call], start + timeout)
            if call.done:
                break
            if time.monotonic() - start >= min(timeout, _PATIENCE_SECONDS):
                self._raise_unreported()
            if time.monotonic() - start >= timeout:
                raise WaitTimeout(self._describe_wait(call, timeout))
        if call.failure:
            self._raise([call])

    def any_done(self, calls: Sequence[Call], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            if not any(call.done for call in calls):
                self._block(calls, deadline)
            else:
                self.collect()
            self._raise_unreported()
            if failed := [call for call in calls if call.failure]:
                self._raise(failed)
            if not calls or any(call.done for call in calls) or time.monotonic() >= deadline:
                return

    def _block(self, calls: Sequence[Call], deadline: float) -> None:
        for call in calls:
            if call.processes.closed:
                raise RunError(f"`{call}` has no result: its processes were closed first")
        missing = list({call.references[rank] for call in calls for rank in call.missing})
        seconds = min(_TICK_SECONDS, max(0, deadline - time.monotonic()))
        if missing:
            ray.wait(missing, num_returns=len(missing) if len(calls) == 1 else 1, timeout=seconds)
        else:
            time.sleep(seconds)
        self.collect()

    def _look_for_deaths(self) -> None:
        """An idle process has no call to fail, so it gets one."""
        for processes in self.watched:
            if processes.death is None and (rank := processes.dead_rank()) is not None:
                ping = self.follow(Call(processes, processes.title, None, {rank: processes.hosts[rank].ping.remote()}))
                ray.wait([ping.references[rank]], timeout=_ECHO_SECONDS)
                self.collect()

    def _raise_unreported(self) -> None:
        self._look_for_deaths()
        if self._unreported:
            self._raise(list(self._unreported))

    def _raise(self, calls: Sequence[Call]) -> None:
        failure = first_cause(call.failure for call in calls)
        deadline = time.monotonic() + _ECHO_SECONDS
        while failure and failure.echo and time.monotonic() < deadline:
            self.collect()
            self._look_for_deaths()
            deaths = [processes.death for processes in self.watched]
            failure = first_cause([*deaths, *(call.failure for call in [*calls, *self._unreported])])
            if failure and failure.echo:
                time.sleep(_TICK_SECONDS)
        if failure is None:
            return
        for call in [*calls, *self._unreported]:
            # What follows from this failure is told with it.
            if (other := call.failure) and (other.echo or other == failure):
                call.reported = True
        self._unreported = [call for call in self._unreported if not call.reported]
        raise WorkerError(failure)

    def _note_loss(self, call: Call, rank: int, error: RayError) -> bool:
        """Returns whether it is news."""
        processes = call.processes
        # A RayTaskError comes from a live process, whose argument was lost with another.
        died = isinstance(error, RayActorError | OutOfMemoryError) and not isinstance(error, RayTaskError)
        kind, cause = _describe_death(error) if died else ("other", str(error))
        failure = Failure(
            group=call.group, method=call.method, process=processes.known[rank], kind=kind, cause=cause, echo=not died
        )
        news = processes.death is None if died else not isinstance(getattr(error, "cause", None), RayActorError)
        if died:
            processes.death = processes.death or failure
        call.losses[rank] = processes.death if died and processes.death else failure
        return news

    def _describe_wait(self, call: Call, timeout: float) -> str:
        lines = [f"`{call}` did not finish within {timeout:g} s; waiting for {_name_ranks(call)}"]
        oldest = next(iter(self._pending.values()))[0]
        if oldest is not call:
            lines.append(f"The oldest unfinished call is `{oldest}`, which waits for {_name_ranks(oldest)}")
        for processes in dict.fromkeys([call.processes, oldest.processes]):
            lines += [
                f"`{processes.title}` {info} has no heartbeat: it is stopped or cut off" for info in processes.silent()
            ]
        return "\n".join(lines)


def _name_ranks(call: Call) -> str:
    named = ", ".join(str(call.processes.known[rank]) for rank in call.missing[:_MOST_RANKS_NAMED])
    more = len(call.missing) - _MOST_RANKS_NAMED
    return f"{named} and {more} more" if more > 0 else named


def _describe_death(error: RayError) -> tuple[Kind, str]:
    text = str(error)
    if isinstance(error, OutOfMemoryError) or "low on memory" in text:
        return "out_of_memory", "Ray killed the process because its node ran out of memory"
    if re.search(r"node (has died|died|was terminated|was preempted)", text):
        return "died", "its node was lost"
    if "connection error" in text or "unavailable" in text:
        return "died", "the process ended abruptly: it was killed (perhaps by the system, for memory) or it crashed"
    return "died", text
