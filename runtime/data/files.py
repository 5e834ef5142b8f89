"""Reads JSON Lines, JSON, Parquet and CSV files in blocks of rows, with every value as it was written."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import PurePosixPath
from typing import IO, Any

from distrl.runtime.data.json_files import json_items, parse_line
from distrl.runtime.data.tables import table_rows
from distrl.runtime.errors import InputError
from distrl.runtime.remote import filesystem, reaching

Record = dict[str, Any]
Rows = Iterator[tuple[str, Record]]  # each with its origin, such as "sums.jsonl, row 7"
Block = Iterable[tuple[str, Record]]  # it can be sent to another process, which then does most of the parsing

_FEW_BYTES = 2**18
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_ADVICE = {
    r"\.(xls[xmb]?|ods|numbers)": "Save the sheet as CSV UTF-8",
    r"\.(zip|tar|tgz|7z|rar)": "Unpack it",
    r"\.txt": "If it holds a table or JSON Lines, give it that ending",
    r"\.arrow": "Write it with the data set's `to_parquet`",
}
_TEMPLATE_INPUTS = ("tools", "functions", "tool_calls", "function_call", "chat_template_kwargs")


def read_rows(path: str) -> Rows:
    return chain.from_iterable(read_blocks(path, _FEW_BYTES))


def read_blocks(path: str, size: int) -> Iterator[Block]:
    """Each holds about `size` bytes. One file is always cut at the same rows."""
    require_readable(path)
    with reaching(path):
        try:
            yield from _READERS[endings_of(path)[0]](path, size)
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text: save it again with the UTF-8 encoding") from None


def count_rows(path: str) -> int:
    if endings_of(path)[0] == ".parquet":
        with reaching(path), _parquet(path) as table:
            return int(table.metadata.num_rows)
    return sum(len(block.rows) for block in read_blocks(path, _FEW_BYTES) if isinstance(block, _Items))


def endings_of(path: str) -> tuple[str, str | None]:
    """That of the format, and the codec around it."""
    name = PurePosixPath(re.sub(r"^(https?://[^?#]*).*", r"\1", path.lower()))
    codec = _CODECS.get(name.suffix)
    return (name.with_suffix("") if codec else name).suffix, codec


def require_readable(path: str) -> None:
    if (ending := endings_of(path)[0]) not in _READERS:
        advice = next((f". {text}" for pattern, text in _ADVICE.items() if re.fullmatch(pattern, ending)), "")
        raise InputError(
            f"{path}: a data file's name must end in one of {', '.join(_READERS)}, "
            f"and then perhaps in {', '.join(_CODECS)}{advice}"
        )


@contextmanager
def _opened(path: str, streamed: bool = True) -> Iterator[IO[bytes]]:
    system, inside = filesystem(path)
    # A web server need not let a reader seek.
    options = {"block_size": 0} if streamed and path.lower().startswith("http") else {}
    with system.open(inside, "rb", **options) as stored:
        if codec := endings_of(path)[1]:
            from fsspec.compression import compr

            with compr[codec](stored, mode="rb") as unpacked:
                yield unpacked
        else:
            yield stored


@contextmanager
def _text(path: str) -> Iterator[IO[str]]:
    with _opened(path) as file:
        yield io.TextIOWrapper(file, encoding="utf-8-sig")


@dataclass(frozen=True)
class _Items:
    path: str
    rows: list[tuple[int, int | None, Any]]  # each one's number, and either its line and its text, or its value

    def __iter__(self) -> Rows:
        for row, line, item in self.rows:
            origin = f"{self.path}, row {row}" + (f" (line {line})" if line and line != row else "")
            value = parse_line(item, self.path, line) if line else item
            if not isinstance(value, dict):
                raise InputError(f'{origin}: a row must be a JSON object, such as {{"prompt": "..."}}')
            yield origin, value


def _in_blocks(path: str, size: int, items: Iterable[tuple[int, int | None, Any, int]]) -> Iterator[Block]:
    rows, filled = [], 0
    for row, line, item, length in items:
        rows.append((row, line, item))
        filled += length
        if filled >= size:
            yield _Items(path, rows)
            rows, filled = [], 0
    if rows:
        yield _Items(path, rows)


def _json_blocks(path: str, size: int) -> Iterator[Block]:
    with _text(path) as file:
        yield from _in_blocks(path, size, json_items(file, path))


def _csv_blocks(path: str, size: int) -> Iterator[Block]:
    rows = table_rows(partial(_text, path), path, tabs_first=endings_of(path)[0] == ".tsv")
    return _in_blocks(path, size, ((row, None, it, sum(len(cell or " ") for cell in it.values())) for row, it in rows))


@dataclass(frozen=True)
class _Table:
    path: str
    first_row: int
    table: Any

    def __iter__(self) -> Rows:
        # The option makes pyarrow several times slower, with or without maps.
        maps = "lossy" if any("map<" in str(kind) for kind in self.table.schema.types) else None
        with reaching(self.path):
            records = self.table.to_pylist(maps_as_pydicts=maps)
        for row, record in enumerate(records, self.first_row):
            yield f"{self.path}, row {row}", _without_filled_nulls(record)


@contextmanager
def _parquet(path: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with _opened(path, streamed=False) as file:
            # Without a buffer's size, it reads a whole row group at once, which may be the whole file.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=2**22, pre_buffer=False)
    except pyarrow.ArrowInvalid as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _parquet_blocks(path: str, size: int) -> Iterator[Block]:
    import pyarrow

    with _parquet(path) as file:
        batches, first_row = [], 1
        for batch in file.iter_batches(batch_size=256, use_threads=False):
            batches.append(batch)
            if sum(it.nbytes for it in batches) >= size or len(batches) * 256 * 64 >= size:
                yield _Table(path, first_row, table := pyarrow.Table.from_batches(batches))
                batches, first_row = [], first_row + len(table)
        if batches:
            yield _Table(path, first_row, pyarrow.Table.from_batches(batches))


def _without_filled_nulls(value: Any, for_template: bool = False) -> Any:
    """Parquet gives an object the keys of all the others in its column, as nulls, which a template would write out."""
    if isinstance(value, list):
        return [item if type(item) is str else _without_filled_nulls(item, for_template) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if type(item) is str else _without_filled_nulls(item, for_template or key in _TEMPLATE_INPUTS)
        for key, item in value.items()
        if item is not None or not for_template
    }


_READERS: dict[str, Callable[[str, int], Iterator[Block]]] = {
    ".jsonl": _json_blocks,
    ".ndjson": _json_blocks,
    ".json": _json_blocks,
    ".parquet": _parquet_blocks,
    ".csv": _csv_blocks,
    ".tsv": _csv_blocks,
}
