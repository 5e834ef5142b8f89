"""The device's allocations: their sizes, their values where those are kept, and the streams that touch them."""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from distrl.runtime.rehearsal.device import streams
from distrl.runtime.rehearsal.device.streams import Stream

_GRAIN = 512  # CUDA's caching allocator rounds sizes up to this
_MOST_INDEX_BYTES = 2**25
Span = tuple[int, int]
WHOLE = (0, 2**63)


class DeviceFault(RuntimeError):
    """On a GPU this would be an error, or a wrong result without one."""


@dataclass(eq=False)
class GraphPool:
    """The memory of some CUDA graphs. It stays as large as it has ever been."""

    used: int = 0
    reserved: int = 0


@dataclass(eq=False)
class Allocation:
    size: int = 0
    values: Tensor | None = None  # bytes, on the host
    address: int = 0  # 0 once it is freed
    pool: GraphPool | None = None
    home: Stream = field(default_factory=streams.current)  # which may reuse it as soon as it is freed
    # For each stream: its last tick here, and that of each range of bytes that it has read or written.
    uses: dict[Stream, tuple[int, dict[tuple[Span, bool], int]]] = field(default_factory=dict)

    def is_settled_for(self, stream: Stream, writing: bool, span: Span = WHOLE) -> bool:
        return not any(
            (writing or wrote) and start < span[1] and span[0] < stop and not stream.follows(other, tick)
            for other, (last, ticks) in self.uses.items()
            if not stream.follows(other, last)
            for ((start, stop), wrote), tick in ticks.items()
        )

    def use(self, stream: Stream, tick: int, writing: bool, span: Span) -> None:
        _, ticks = self.uses.get(stream, (0, {}))
        ticks[span, writing] = tick
        self.uses[stream] = tick, ticks


class Operand(NamedTuple):
    """A device tensor, without a hold on its memory."""

    block: Allocation
    address: int
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @property
    def bytes(self) -> int:
        """An expanded dimension is read once."""
        if 0 not in self.stride:
            return self.dtype.itemsize * self.shape.numel()
        sizes = (size for size, stride in zip(self.shape, self.stride, strict=True) if stride or not size)
        return self.dtype.itemsize * torch.Size(sizes).numel()

    @property
    def span(self) -> Span:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        return self.offset * self.dtype.itemsize, (self.offset + reach + 1) * self.dtype.itemsize

    @property
    def values(self) -> Tensor:
        assert self.block.values is not None
        storage = self.block.values.untyped_storage()
        return torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.stride)


class Memory:
    def __init__(self, all_values: bool) -> None:
        """Without `all_values` it keeps those of indices and masks alone, which decide sizes and costs."""
        self.used = self.peak = 0
        self.fault: str | None = None  # found where nothing can be raised
        self.blocks: dict[int, Allocation] = {}  # by address; none is used twice, so that a stale one shows
        self._all_values, self._end = all_values, _GRAIN
        self._pool: GraphPool | None = None

    def operand(self, tensor: Tensor) -> Operand:
        storage = tensor.untyped_storage()
        if (block := block_of(storage)) is None:
            vars(storage)["block"] = block = Allocation(pool=self._pool)
            weakref.finalize(storage, self._free, block).atexit = False
            is_index = not tensor.dtype.is_floating_point and tensor.dtype != torch.uint8
            self._allocate(block, storage.nbytes(), is_index and storage.nbytes() <= _MOST_INDEX_BYTES)
        elif not block.size and tensor.numel():
            raise DeviceFault("an operation uses a tensor whose memory was released")
        return Operand(block, block.address, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def resize(self, storage: UntypedStorage, size: int) -> None:
        """To nothing, or from nothing."""
        if block := block_of(storage):
            self._free(block)
            block.home, block.uses = streams.current(), {}
            self._allocate(block, size, False)

    def borrow(self, size: int) -> None:
        """For as long as one kernel runs."""
        self._add(size, self._pool)
        self._add(-size, self._pool)

    def capture_into(self, pool: GraphPool | None) -> None:
        self._pool = pool

    def release(self, pool: GraphPool) -> None:
        self.used -= pool.reserved
        pool.reserved = 0

    def _allocate(self, block: Allocation, size: int, keep: bool) -> None:
        block.size, block.address = -(-size // _GRAIN) * _GRAIN, self._end
        self.blocks[block.address], self._end = block, self._end + block.size + _GRAIN
        # Unwritten memory reads as NaN, so that a use of it shows.
        filling = 255 if self._all_values else 0
        block.values = torch.full((size,), filling, dtype=torch.uint8) if keep or self._all_values else None
        self._add(block.size, block.pool)

    def _free(self, block: Allocation) -> None:
        if block.size and not block.is_settled_for(block.home, writing=True):
            self.fault = "a tensor was freed while another stream may still use it"
        self._add(-block.size, block.pool)
        self.blocks.pop(block.address, None)
        if block.pool is None:
            block.size = block.address = 0

    def _add(self, size: int, pool: GraphPool | None) -> None:
        if pool:
            pool.used += size
            size = max(pool.used - pool.reserved, 0) if size > 0 else 0
            pool.reserved += size
        self.used += size
        self.peak = max(self.peak, self.used)


def block_of(storage: UntypedStorage) -> Allocation | None:
    """Pinned host memory has one too, for its streams."""
    return vars(storage).get("block")
