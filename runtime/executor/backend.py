"""What the executor needs from whatever holds the processes: Ray, or torchrun."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import Dispatch, Symbol
from distrl.runtime.workers.trace import Detail, Timing

Value = TypeVar("Value", covariant=True)
DispatchMode = Dispatch | Literal["placed"]


class Future(Protocol[Value]):
    """A call's result. As an argument of another call, it arrives there without passing through the driver."""

    @property
    def timings(self) -> Sequence[Timing]: ...

    def get(self) -> Value: ...

    def lazy(self) -> object:
        """An argument that arrives as a RowSource."""

    def rows(self) -> int: ...


class Group(Protocol):
    @property
    def ready(self) -> Future[object]: ...

    def call(
        self,
        method: str,
        args: Sequence[object] = ...,
        kwargs: Mapping[str, object] | None = ...,
        *,
        dispatch: DispatchMode,
        label: str | None = ...,
    ) -> Future[Any]: ...

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Confinement:
    """For a worker that meets data which `stays_on` a pool: what it prints and raises must stay there too."""

    files: Collection[str]  # of the data, whose names and row numbers an error may give
    methods: Collection[str] | None = None  # those that meet rows; None is all, and the constructor too
    reported: Collection[str] = ()  # those whose results the driver fetches


@dataclass(frozen=True)
class WorkerSpec:
    worker: str | Symbol  # "module:Class", which the driver need not import, or a class in a user's file
    kwargs: Mapping[str, object] = field(default_factory=dict)
    confinement: Confinement | None = None


class CpuProcess(NamedTuple):
    """A process that takes no device. Workers that are given equal ones share it."""

    near: str | None  # the pool on one of whose nodes it is, or None for the driver's node
    job: Literal["data", "reward", "advantages"]
    number: int = 0


class Backend(Protocol):
    def on_devices(self, name: str, processes: str, parallel: Parallel, spec: WorkerSpec) -> Group:
        """Builds a worker in each process of one of the plan's sets."""

    def on_cpu(self, name: str, process: CpuProcess, spec: WorkerSpec) -> Group: ...

    def store_address(self, processes: str) -> tuple[str, int]:
        """Where the sets on both ends of a link can meet."""

    def trace(self, detail: Detail | None) -> None:
        """What the calls on devices record from now on."""

    def wait(self, futures: Sequence[Future[object]]) -> None:
        """Waits until all are done, within the run's deadlines, and fetches nothing. It raises the first failure."""


def result_of(backend: Backend, future: Future[Value]) -> Value:
    backend.wait([future])
    return future.get()
