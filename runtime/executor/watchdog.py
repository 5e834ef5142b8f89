"""Under torchrun no driver stands outside the ranks, so each rank watches for a hang from a thread."""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from distrl.runtime.heartbeat import BEAT_SECONDS, Stack, beats, lapsed, suspect
from distrl.runtime.workers.rendezvous import reach_store

_ANSWER_SECONDS = 5.0


@contextmanager
def watching(timeout: float) -> Iterator[None]:
    """On every rank. When none makes progress for `timeout`, the one that hangs is named and the processes exit."""
    store = reach_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    own = PrefixStore(f"distrl/watchdog/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    ended = threading.Event()
    arguments = (own, dist.get_rank(), dist.get_world_size(), timeout, ended)
    thread = threading.Thread(target=_watch, args=arguments, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_ANSWER_SECONDS)


def _watch(store: Store, rank: int, size: int, timeout: float, ended: threading.Event) -> None:
    # Time is counted in beats, so that a job that was suspended does not seem to hang when it wakes.
    own, total, still_beats = 0, 0, 0
    for beat in beats():
        before, total = total, store.add("progress", beat.progress - own)
        own, still_beats = beat.progress, still_beats + 1 if total == before else 0
        if still_beats * BEAT_SECONDS > timeout or store.check(["stalled"]):
            store.set(f"stack/{rank}", json.dumps([socket.gethostname(), beat.stack]))
            if store.add("stalled", 1) == 1:
                print(f"error: {_describe(store, size, timeout)}", file=sys.stderr, flush=True)
            else:
                time.sleep(2 * _ANSWER_SECONDS)  # torchrun would end the rank that is about to tell
            os._exit(1)
        if ended.wait(BEAT_SECONDS):
            return


def _describe(store: Store, size: int, timeout: float) -> str:
    keys = [f"stack/{rank}" for rank in range(size)]
    with suppress(dist.DistStoreError):
        store.wait(keys, timedelta(seconds=_ANSWER_SECONDS))
    stacks: dict[str, Stack] = {}
    for rank, key in enumerate(keys):
        if not store.check([key]):
            return f"rank {rank} hangs: it has no heartbeat, so it is frozen or cut off"
        host, stack = json.loads(store.get(key))
        stacks[f"rank {rank} on {host}"] = [(file, line, function) for file, line, function in stack]
    who, place = suspect(stacks)
    return f"{who} hangs: {lapsed(timeout)}. {place}"
