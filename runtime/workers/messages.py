"""What the driver and a process say to each other, and how replies become a result."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from distrl.compiler.plan.placement import Parallel
from distrl.runtime.batch import Batch, Placed
from distrl.runtime.batch.sources import gathering_order
from distrl.runtime.errors import InputError
from distrl.runtime.workers.dispatch import Dispatch, Split, is_source
from distrl.runtime.workers.failures import Failure
from distrl.runtime.workers.packing import INLINE_BYTES, pack, unpack
from distrl.runtime.workers.stored import Block, Held, StoredRows, load, store
from distrl.runtime.workers.trace import Detail, Span


@dataclass(frozen=True)
class ReturnValue:
    """One rank's return value: the blocks of a batch, or any other value."""

    blocks: list[Block] | None = None
    value: Held | None = None  # beside blocks, the row numbers of a Placed

    @classmethod
    def of(cls, value: object, may_inline: bool, only_node: bool) -> "ReturnValue":
        if isinstance(value, Batch):
            return cls(store(value, may_inline, only_node))
        if isinstance(value, Placed):
            return cls(store(value.batch, may_inline, only_node), _hold(value.rows))
        return cls(value=None if value is None else _hold(value))

    @property
    def in_store(self) -> bool:
        held = [self.value, *(it for block in self.blocks or () for it in [block.meta, *block.columns.values()])]
        return any(isinstance(it, ray.ObjectRef) for it in held)

    def load(self) -> Any:
        value: Any = self.value and unpack(load([self.value])[0])
        if self.blocks is None:
            return value
        batch = StoredRows.of(self.blocks).fetch()
        return batch if self.value is None else Placed(batch, value)


@dataclass(frozen=True, kw_only=True)
class Reply:
    start: float = 0
    end: float = 0
    pid: int | None = None
    result: ReturnValue = ReturnValue()
    rows: int | None = None  # in the batch that the rank was given
    failure: Failure | None = None
    skipped: bool = False  # the failure is an earlier call's
    spans: Sequence[Span] = ()
    profile: bytes | None = None

    def sealed(self) -> "Reply | bytes":
        """Ray passes bytes on much faster than objects, but it has to see any references."""
        return self if self.result.in_store else pickle.dumps(self)

    @staticmethod
    def opened(sealed: "Reply | bytes") -> "Reply":
        reply: Reply = pickle.loads(sealed) if isinstance(sealed, bytes) else sealed
        return reply


@dataclass(frozen=True, kw_only=True)
class ResultReader:
    """How to read a call's replies. It runs wherever the result is needed, so rows never pass through the driver."""

    call: str
    mode: Dispatch
    answering: tuple[int, ...]  # positions among the replies
    columns: tuple[str, ...] | None = None
    lazy: bool = False

    def value(self, replies: Sequence[Reply]) -> Any:
        """A batch comes as StoredRows."""
        answers = [replies[position] for position in self.answering]
        results = [answer.result for answer in answers]
        try:
            rows = self._rows(results, [answer.rows for answer in answers])
            if rows is not None:
                return rows if self.columns is None else rows.select(self.columns)
            if self.columns is not None or self.lazy:
                raise InputError("it is not a batch, so `select` and `lazy` do not apply")
            return self.mode.collect([result.load() for result in results], [answer.rows for answer in answers])
        except (InputError, ValueError, KeyError) as error:
            raise InputError(f"the result of `{self.call}`: {error.args[0] if error.args else repr(error)}") from None

    def _rows(self, results: list[ReturnValue], given: list[int | None]) -> StoredRows | None:
        batches = [result for result in results if result.blocks is not None]
        others = [result for result in results if result.blocks is None and result.value is not None]
        if not self.mode.joins_rows or not batches or others:
            return None
        if isinstance(self.mode, Split) and any(n and it.blocks is None for it, n in zip(results, given, strict=True)):
            raise InputError("some ranks returned a Batch and others None, which would lose their rows")
        blocks = [block for result in batches for block in result.blocks or ()]
        positions = [result.value for result in batches if result.value is not None]
        if not positions:
            return StoredRows.of(blocks)
        if len(positions) != len(batches):
            raise InputError("some ranks returned a Placed and others a Batch")
        return StoredRows.of(blocks, gathering_order([unpack(packed) for packed in load(positions)]))


@dataclass(frozen=True)
class Awaited:
    """An argument that is an earlier call's result, to be shared out once it exists."""

    number: int


@dataclass(frozen=True, kw_only=True)
class CallRequest:
    group: str
    method: str
    mode: Dispatch
    parallel: Parallel
    inputs: list[tuple[ResultReader, slice]]  # for each future among the arguments, where its replies are
    batch_rows: tuple[int, ...]  # of each batch that the driver itself passed
    detail: Detail | None = None

    def arguments(
        self, rank: int, opened: Callable[[Callable[[int], Any]], Any], earlier: Sequence[Reply]
    ) -> tuple[list[Any], dict[str, Any]]:
        """A rank's arguments, with earlier results in the place of futures. `opened` unpacks what the driver sent."""
        totals = set(self.batch_rows)

        def supply(number: int) -> Any:
            reader, replies = self.inputs[number]
            value = reader.value(earlier[replies])
            return value if reader.lazy else fetched(value)

        def share(argument: Any) -> Any:
            if not isinstance(argument, Awaited):
                return argument
            reader, replies = self.inputs[argument.number]
            value = reader.value(earlier[replies])
            if is_source(value):
                totals.add(len(value))
            return fetched(self.mode.share(value, rank, self.parallel))

        received = map_arguments(opened(supply), share)
        if isinstance(self.mode, Split) and len(totals) > 1:
            raise InputError(f"batches that are split together need equal row counts, but these have {sorted(totals)}")
        return received


def fetched(value: Any) -> Any:
    return value.fetch() if is_source(value) else value


def map_arguments(arguments: Any, change: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = arguments
    return [change(it) for it in args], {name: change(it) for name, it in kwargs.items()}


def _hold(value: object) -> Held:
    packed = pack(value)
    return packed if packed.size <= INLINE_BYTES else ray.put(packed)
