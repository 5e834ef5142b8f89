"""What went wrong in which process."""

import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from distrl.runtime.errors import InputError, RewardError, RunError

Kind = Literal["died", "out_of_memory", "input", "other"]

_OUR_FOLDER = f"{Path(__file__).parent}/"
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory", re.IGNORECASE)
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)")


@dataclass(frozen=True)
class ProcessInfo:
    rank: int
    host: str
    pid: int | None  # None until the process has started
    device: str
    node: str = field(default="", repr=False)  # Ray's id

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}" + (f" (pid {self.pid})" if self.pid else "")


@dataclass(frozen=True, kw_only=True)
class Failure:
    group: str
    method: str | None
    process: ProcessInfo
    kind: Kind
    cause: str
    exception: str | None = None  # the name of its class
    time: float = 0  # unknown for a death
    echo: bool = False  # the process lost a peer or an input, so the cause is likely to be elsewhere


def first_cause(failures: Iterable[Failure | None]) -> Failure | None:
    """An exception comes before a death, since gloo may abort the peers of a rank that has left a collective."""
    return min(filter(None, failures), key=lambda it: (it.echo, it.kind == "died", it.time), default=None)


class WorkerError(RunError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.group, self.method, self.kind, self.cause = failure.group, failure.method, failure.kind, failure.cause
        self.exception = failure.exception
        self.rank, self.host, self.pid = failure.process.rank, failure.process.host, failure.process.pid

    def __str__(self) -> str:
        if self.exception == RewardError.__name__:  # it names its role, and the process that called it is of no account
            return self.cause
        verb = {"died": "died", "out_of_memory": "ran out of memory"}.get(self.kind, "failed")
        during = f" in `{self.method}`" if self.method else ""
        return f"`{self.group}` {self.args[0].process} {verb}{during}:\n{self.cause}"


class WaitTimeout(RunError):
    pass


def kind_of(error: BaseException) -> Kind:
    if isinstance(error, InputError):
        return "input"
    exhausted = isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    )
    return "out_of_memory" if exhausted else "other"


def lost_peer(error: BaseException) -> bool:
    """gloo raises plain RuntimeErrors, so only the text tells."""
    if error.__cause__ and lost_peer(error.__cause__):
        return True
    distributed = type(error).__module__ == "torch.distributed" or _LOST_PEER.search(str(error))
    return isinstance(error, RuntimeError) and kind_of(error) == "other" and bool(distributed)


def cause_of(error: BaseException) -> str:
    if isinstance(error, RunError):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
