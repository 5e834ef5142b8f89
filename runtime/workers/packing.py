"""Serialises values so that tensors cross Ray's object store as plain buffers, several times faster than pickled."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from ray import cloudpickle
from torch import Tensor

from distrl.runtime.batch import Batch
from distrl.runtime.workers.spare_memory import allocate

Bytes = NDArray[np.uint8]

# Ray keeps an argument or a result of up to 100 KiB in the message itself, and so in the driver.
INLINE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Serialized:
    pickled: bytes
    buffers: list[Bytes]  # of large tensors: views of the value's own memory, until Ray stores them

    @property
    def size(self) -> int:
        return len(self.pickled) + sum(buffer.nbytes for buffer in self.buffers)


class Placeholder:
    """Stands for a value that only the receiver can supply."""


def pack(value: object, number: Callable[[Any], int] | None = None) -> Serialized:
    """`number` gives each placeholder the number by which `unpack` asks for its value."""
    file = io.BytesIO()
    buffers: list[Bytes] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes > INLINE_BYTES:
            buffers.append(np.frombuffer(memory, np.uint8))
        return memory.nbytes <= INLINE_BYTES

    _Pickler(file, stays_in_pickle, number).dump(value)  # type: ignore[no-untyped-call]
    return Serialized(file.getvalue(), buffers)


def unpack(packed: Serialized, supply: Callable[[int], Any] | None = None, *, copy: bool = True) -> Any:
    """Without `copy`, tensors are views of memory that other processes read: they must not reach a worker."""
    buffers = [buffer.copy() if copy else np.asarray(_Writable(buffer)) for buffer in packed.buffers]
    return _Unpickler(io.BytesIO(packed.pickled), buffers, supply).load()


def concatenate(parts: list[Tensor]) -> Tensor:
    shape = (sum(map(len, parts)), *parts[0].shape[1:])
    memory = allocate(sum(part.nbytes for part in parts))
    return torch.cat(parts, out=_tensor(memory, parts[0].dtype, shape))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, keep: Callable[[Any], bool], number: Callable[[Any], int] | None) -> None:
        super().__init__(file, protocol=5, buffer_callback=keep)  # type: ignore[no-untyped-call]
        self._number = number

    def reducer_override(self, value: Any) -> Any:
        if value is _tensor or value is Batch:  # cloudpickle takes long to find that it can go by name
            return NotImplemented
        if type(value) is Tensor and value.layout == torch.strided and not (value.is_quantized or value.is_meta):
            flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            # A tensor of one element counts as contiguous whatever its stride.
            memory = flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()
            return _tensor, (pickle.PickleBuffer(memory.data), value.dtype, tuple(value.shape))
        if isinstance(value, Placeholder) and self._number:
            return _supplied, (self._number(value),)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, buffers: list[Bytes], supply: Callable[[int], Any] | None) -> None:
        super().__init__(file, buffers=buffers)
        self._supply = supply

    def find_class(self, module: str, name: str) -> Any:
        return self._supply if (module, name) == (__name__, _supplied.__name__) else super().find_class(module, name)


class _Writable:
    """torch has no read-only tensors, and warns of read-only arrays."""

    def __init__(self, array: Bytes) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _supplied(number: int) -> None:
    """Only a name in the pickle, which `_Unpickler` replaces."""


def _tensor(memory: Bytes | bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not len(memory):
        return torch.empty(shape, dtype=dtype)
    # Detached, since autograd forbids some writes into a view.
    return torch.frombuffer(memory, dtype=dtype).view(shape).detach()
