"""Encodes blocks on this machine's cores."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any

from distrl.runtime.data.compat import hide_torch
from distrl.runtime.errors import RunError

_MOST_PROCESSES = 64  # one reader can feed no more


def on_cores(
    work: Callable[[Any], Any], tasks: Callable[[int], Iterator[Any]], items: list[int], most: int
) -> Iterator[Any]:
    """The results in order. Only a few tasks are ever waiting, so memory does not grow with their number."""
    processes = max(1, min(cores(), most, _MOST_PROCESSES))
    # Not forked, since this process has Ray's threads.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _adopt, (pickle.dumps(work),))
    waiting: deque[Future[Any]] = deque()
    try:
        for task in (task for item in items for task in tasks(item)):
            waiting.append(pool.submit(_do, task))
            if len(waiting) > 2 * processes:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenExecutor:
        raise RunError("a process that encoded rows was killed, perhaps for lack of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def become_child() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the pool
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A pool's processes would wait forever for a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


_work: Callable[[Any], Any]


def _adopt(work: bytes) -> None:
    global _work
    become_child()
    hide_torch()
    _work = pickle.loads(work)


def _do(task: Any) -> Any:
    return _work(task)
