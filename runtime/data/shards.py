"""One block of a file's rows, read and encoded, as an Arrow file. `max_tokens` is applied when rows are drawn."""

import hashlib
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.ipc

from distrl.compiler.plan.experiment import Data
from distrl.runtime.collector import collector_paused
from distrl.runtime.data.arrays import as_arrow, as_binary, as_lists, as_numpy
from distrl.runtime.data.column_types import Census
from distrl.runtime.data.encoding import Encoded, Sides
from distrl.runtime.data.files import Block
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.loading import Fitter, extent_of
from distrl.runtime.data.records import RowReader, numbers_of
from distrl.runtime.errors import RunError

EXTENT = ("length", "first_target", "last_target")


@dataclass(frozen=True, kw_only=True)
class Task:
    file: int  # among those of the source
    number: int  # among the file's blocks
    is_last: bool
    path: str
    columns: tuple[str, ...]
    block: Block


@dataclass(kw_only=True)
class Summary:
    is_last: bool  # of its file
    is_general: bool  # it holds for any `max_tokens` and `overlong`
    mapped: set[str]  # as in `RowReader.seen`
    names: dict[str, None] = field(default_factory=dict)  # of the rows' columns
    types: Census = field(default_factory=Census)


@dataclass(frozen=True)
class Made:
    file: int
    number: int
    is_general: bool
    content: bytes


@dataclass(frozen=True)
class BlockEncoder:
    """It runs in any process, on any node."""

    data: Data
    fitter: Fitter | None

    def __call__(self, task: Task) -> Made:
        with collector_paused():
            reader = RowReader(self.data, task.columns)
            rows = [reader.read(origin, record) for origin, record in task.block]
            encoded: list[Sides] = self.fitter.encode(rows) if self.fitter else [()] * len(rows)
            is_general = all(side.checked for sides in encoded for side in sides)
            summary = Summary(is_last=task.is_last, is_general=is_general, mapped=reader.seen)
            for row in rows:
                summary.names |= dict.fromkeys(row.record)
            if self.fitter and self.data.kind != "prompts":  # nothing reads their text again
                rows = [FileRow(row.origin, numbers_of(row, self.data), (), {}) for row in rows]
            for row in rows:
                summary.types.count(row.record)
            return Made(task.file, task.number, is_general, _written(task.path, rows, encoded, summary))


def _written(path: str, rows: list[FileRow], encoded: list[Sides], summary: Summary) -> bytes:
    extents = np.array([extent_of(sides) if sides else (0, 0, -1) for sides in encoded], np.int64)
    columns = {name: as_arrow(values) for name, values in zip(EXTENT, extents.T, strict=True)}
    columns["whole"] = as_arrow(np.array([all(side.whole for side in sides) for sides in encoded]))
    columns["digest"] = as_arrow(np.frombuffer(b"".join(map(_digest, rows, encoded)), np.uint64))
    # A record may hold any of Parquet's types, and one column different types in different rows.
    kept = [(row.origin.removeprefix(path), row.record, row.form, row.places) for row in rows]
    columns["row"] = as_binary([pickle.dumps(each) for each in kept])
    for side in range(len(encoded[0])):
        columns[f"tokens_{side}"] = as_lists([sides[side].tokens for sides in encoded], np.int32)
        columns[f"targets_{side}"] = as_lists([sides[side].targets for sides in encoded], np.bool_)
    table = pyarrow.RecordBatch.from_arrays(
        [*columns.values()], [*columns], metadata={"summary": pickle.dumps(summary)}
    )
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_file(sink, table.schema) as writer:
        writer.write_batch(table)
    return bytes(sink.getvalue())


def _digest(row: FileRow, sides: Sides) -> bytes:
    digest = hashlib.sha256(json.dumps(row.record, sort_keys=True, default=repr).encode() if row.record else b"")
    for side in sides:
        digest.update(len(side.tokens).to_bytes(8) + side.tokens.tobytes() + side.targets.tobytes())
    return digest.digest()[:8]


@dataclass(frozen=True)
class RowShard:
    path: str  # of the file that its rows are from
    stored: Path | bytes

    @contextmanager
    def opened(self) -> Iterator["OpenShard"]:
        """A mapping lasts only this long, so the pages that were read never add up."""
        try:
            source = pyarrow.memory_map(str(self.stored)) if isinstance(self.stored, Path) else self.stored
            table = pyarrow.ipc.open_file(source).get_batch(0)
        except (OSError, pyarrow.ArrowException) as error:
            raise RunError(
                f"the cached rows of {self.path} cannot be read: {error}. The same command resumes"
            ) from None
        yield OpenShard(self.path, table)


@dataclass(frozen=True)
class OpenShard:
    path: str
    table: Any

    @property
    def summary(self) -> Summary:
        summary: Summary = pickle.loads(self.table.schema.metadata[b"summary"])
        return summary

    def column(self, name: str, dtype: Any = np.int64) -> Any:
        return as_numpy(self.table[name], dtype)

    def row(self, at: int) -> FileRow:
        place, *rest = pickle.loads(self.table["row"][at].as_py())
        return FileRow(self.path + place, *rest)

    def sides(self, at: int) -> Sides:
        def values(name: str, dtype: Any) -> Any:
            return as_numpy(self.table[name][at].values, dtype)

        sides = [side for side in (0, 1) if f"tokens_{side}" in self.table.schema.names]
        return tuple(Encoded(values(f"tokens_{it}", np.int32), values(f"targets_{it}", np.bool_)) for it in sides)
