"""Tells a hang by missing progress, and names the rank that hangs and not the peers that wait for it."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from distrl.runtime.executor.faults import HungError
from distrl.runtime.heartbeat import Beat, Stack, lapsed, suspect
from distrl.runtime.workers.calls import Call
from distrl.runtime.workers.processes import Processes

_LOOK_SECONDS = 5.0
_SILENT_SECONDS = 30.0
_GLANCE_SECONDS = 3.0
_ADVICE = "If it is only slow, call `distrl.runtime.progress.advance()` as it goes, or raise `timeout`"


@dataclass
class _Seen:
    """Of one set of processes. Times are by the detector's clock."""

    worked: float  # when it last made progress, or what it waits for did
    beats: dict[int, Beat] = field(default_factory=dict)
    heard: dict[int, float] = field(default_factory=dict)


class HangDetector:
    """The ranks of a set wait for each other, so a set is judged as one. `partners` are those that a call talks to."""

    def __init__(self, partners: Callable[[Call], Iterable[Processes]]) -> None:
        self._partners = partners
        self._seen: dict[Processes, _Seen] = {}
        # It runs only while the driver looks, so that a job that was suspended does not seem to hang when it wakes.
        self._clock = self._anyone_worked = 0.0
        self._looked = time.monotonic()

    def look(self, sets: Sequence[Processes], waited: float, timeout: float, starting: bool) -> None:
        """Raises HungError. While workers start, any may wait for another's download."""
        interval, passed = min(_LOOK_SECONDS, timeout / 4), time.monotonic() - self._looked
        if min(passed, waited) < interval:
            return
        self._clock += min(passed, 2 * _LOOK_SECONDS)
        self._looked = time.monotonic()
        self._seen = {processes: self._listen(processes) for processes in sets}
        for processes, seen in self._seen.items():
            if starting or self._waits_for_inputs(processes):
                seen.worked = self._anyone_worked
        awaited = {
            processes: [processes, *(other for call in self._begun(processes) for other in self._partners(call))]
            for processes in sets
        }
        for processes, seen in self._seen.items():
            seen.worked = max(self._seen[other].worked for other in awaited[processes])
        if stalled := [it for it, seen in self._seen.items() if self._clock - seen.worked > timeout]:
            raise self._hang(stalled, timeout)

    def _listen(self, processes: Processes) -> _Seen:
        seen = self._seen.get(processes)
        if seen is None:
            seen, self._anyone_worked = _Seen(self._clock), self._clock
        for rank, beat in processes.beats().items():
            earlier, seen.beats[rank] = seen.beats.get(rank), beat
            if earlier is None or beat.progress != earlier.progress:
                seen.worked = self._anyone_worked = self._clock
            if earlier is None or beat.number != earlier.number:
                seen.heard[rank] = self._clock
            elif self._clock - seen.heard[rank] >= _SILENT_SECONDS:
                # A long call into C that holds the GIL stops the heartbeat too.
                if not processes.runs(rank):
                    raise _frozen(processes, rank)
                seen.heard[rank] = self._clock
        return seen

    def _busy(self, processes: Processes) -> dict[int, Stack]:
        return {rank: stack for rank, beat in self._seen[processes].beats.items() if (stack := _of_call(beat.stack))}

    def _begun(self, processes: Processes) -> list[Call]:
        calls = processes.current_calls()
        return list(dict.fromkeys(calls[rank] for rank in self._busy(processes) if rank in calls))

    def _waits_for_inputs(self, processes: Processes) -> bool:
        """Ranks that have begun a call may be waiting for one that cannot begin it yet."""
        busy, begun = self._busy(processes), self._begun(processes)
        return not begun or any(rank not in busy for call in begun for rank in call.missing)

    def _hang(self, stalled: Sequence[Processes], timeout: float) -> HungError:
        for processes in stalled:
            for process in processes.silent(_GLANCE_SECONDS):
                if not processes.runs(process.rank):
                    return _frozen(processes, process.rank)
                return HungError(f"{_who_hangs(processes, process.rank)}: {lapsed(timeout)}, in C code with the GIL")
        stacks = {(it, rank): stack for it in stalled for rank, stack in self._busy(it).items()}
        if not stacks:
            waiting = dict.fromkeys(f"`{call}`" for it in stalled for call in it.current_calls().values())
            return HungError(f"{lapsed(timeout)}: no process has begun {', '.join(waiting)}")
        (processes, rank), place = suspect(stacks)
        is_users = not any("/runtime/roles/" in file for file, _, _ in stacks[processes, rank])
        return HungError(f"{_who_hangs(processes, rank)}: {lapsed(timeout)}. {place}" + f"\n{_ADVICE}" * is_users)


def _frozen(processes: Processes, rank: int) -> HungError:
    return HungError(f"{_who_hangs(processes, rank)}: it has no heartbeat, so it is frozen or cut off")


def _who_hangs(processes: Processes, rank: int) -> str:
    call = processes.current_calls().get(rank)
    during = f" in `{call.method}`" if call and call.method else ""
    return f"`{call.group if call else processes.title}` {processes.known[rank]} hangs{during}"


def _of_call(stack: Stack) -> Stack:
    """The frames inside the worker's method. An idle process has none."""
    ours = (depth for depth, (file, _, _) in enumerate(stack) if file.endswith("/workers/host.py"))
    depth = next(ours, None)
    return [] if depth is None else stack[: depth or 1]
