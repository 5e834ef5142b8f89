"""What a process says of itself twice a second, and what the stacks of stalled ranks tell."""

import itertools
import linecache
import re
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

import psutil

from distrl.runtime import progress

BEAT_SECONDS = 0.5

Stack = list[tuple[str, int, str]]  # file, line and function, innermost first
Rank = TypeVar("Rank")

_WORKING_BYTES = 64 * 2**10  # between two beats; logging moves less
_WORKING_CPU_SECONDS = 0.05  # between two beats; a loop that polls and sleeps takes less
_SPINNING_LINES = 2  # a busy wait is seen at no more lines than these
_FRAMES_SHOWN = 4
_COMMUNICATING_FILE = re.compile(r"/torch/distributed/|/site-packages/ray/|^python/ray/|/edge/wire\.py")
_COMMUNICATING_LINE = re.compile(r"\b(req\w*|handle|work|(send|recv|allreduce)\(.*\))\.wait\(|ProcessGroup\w+\(")


class Beat(NamedTuple):
    number: int
    progress: int
    stack: Stack  # of the main thread


def beats() -> Iterator[Beat]:
    """For a thread of its own. Code that reports no progress makes some by moving data in files, or by computing."""
    process, moved, used = psutil.Process(), 0, 0.0
    places: deque[Stack] = deque(maxlen=_SPINNING_LINES)
    for number in itertools.count():
        counters, stack = process.io_counters(), _main_stack()
        moved_before, moved = moved, counters.read_chars + counters.write_chars
        used_before, used = used, time.process_time()
        # A rank that waits in NCCL keeps a core busy too, but stays where it is.
        computes = used - used_before >= _WORKING_CPU_SECONDS and stack not in places
        if stack not in places:
            places.append(stack)
        if computes or moved - moved_before >= _WORKING_BYTES:
            progress.advance()
        yield Beat(number, progress.done(), stack)


def suspect(stacks: Mapping[Rank, Stack]) -> tuple[Rank, str]:
    """The rank that the others wait for, and its place in words."""
    # On a GPU a waiting rank can be anywhere that reads a result, so the rarest place is the likeliest cause.
    crowd = Counter(stack[0] for stack in stacks.values())
    rank = min(stacks, key=lambda it: (_communicates(stacks[it]), crowd[stacks[it][0]]))
    shown = reversed(stacks[rank][:_FRAMES_SHOWN])
    frames = "".join(f'\n  File "{file}", line {line}, in {function}' for file, line, function in shown)
    place = "Every busy rank waits for another. This one is at" if _communicates(stacks[rank]) else "It is at"
    return rank, f"{place}:{frames}"


def lapsed(timeout: float) -> str:
    return f"no progress within the experiment's `timeout` of {timeout:g} s"


def _main_stack() -> Stack:
    frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]


def _communicates(stack: Stack) -> bool:
    file, line, _ = stack[0]
    return bool(_COMMUNICATING_FILE.search(file) or _COMMUNICATING_LINE.search(linecache.getline(file, line)))
