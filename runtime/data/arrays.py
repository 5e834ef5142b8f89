"""Between NumPy and Arrow by their buffers. pyarrow's own conversions import pandas, which takes a second."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import DTypeLike, NDArray


def as_arrow(values: NDArray[Any]) -> Any:
    content = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else np.ascontiguousarray(values)
    kind = pyarrow.from_numpy_dtype(values.dtype)
    return pyarrow.Array.from_buffers(kind, len(values), [None, pyarrow.py_buffer(content)])


def as_binary(values: Sequence[bytes]) -> Any:
    buffers = [None, pyarrow.py_buffer(_offsets(map(len, values))), pyarrow.py_buffer(b"".join(values))]
    return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(values), buffers)


def as_lists(rows: Sequence[NDArray[Any]], dtype: DTypeLike) -> Any:
    values = as_arrow(np.concatenate([np.empty(0, dtype), *rows]))
    return pyarrow.LargeListArray.from_arrays(as_arrow(_offsets(map(len, rows))), values)


def as_numpy(array: Any, dtype: DTypeLike) -> NDArray[Any]:
    """A copy, which outlives a mapped file."""
    start, stop, content = array.offset, array.offset + len(array), array.buffers()[1] or b""
    if dtype == np.bool_:
        bits = np.frombuffer(content, np.uint8)[start // 8 : -(-stop // 8)]
        return np.unpackbits(bits, bitorder="little")[start % 8 :][: len(array)].astype(np.bool_)
    return np.frombuffer(content, dtype, stop)[start:].copy()


def _offsets(lengths: Iterable[int]) -> NDArray[np.int64]:
    return np.cumsum([0, *lengths], dtype=np.int64)
