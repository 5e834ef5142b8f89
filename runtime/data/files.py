"""Reads the rows of JSON Lines, JSON, Parquet and CSV files, with every value as it was written."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from distrl.runtime.data.tables import table_rows
from distrl.runtime.errors import InputError

Record = dict[str, Any]
Rows = Iterator[tuple[str, Record]]  # each with its origin, such as "sums.jsonl, row 7"

_TEMPLATE_INPUTS = ("tools", "functions", "tool_calls", "function_call", "chat_template_kwargs")


def read_rows(path: str) -> Rows:
    reader = _READERS.get(Path(path).suffix.lower())
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder: list its files in `path`")
    if reader is None:
        raise InputError(f"{path}: a data file's name must end in one of {', '.join(_READERS)}")
    try:
        yield from reader(path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it again with the UTF-8 encoding") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}") from None


def _json_rows(path: str) -> Rows:
    # pyarrow's JSON reader would refuse a column that mixes "7" and 7, and turn text that looks like a date into one.
    with open(path, encoding="utf-8-sig") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        first = next(lines, None)
        if first is None:
            return
        if first[1].lstrip().startswith("["):  # either ending is used for either form
            for row, value in enumerate(_parse_json(first[1] + file.read(), path, first[0]), 1):
                yield _json_row(f"{path}, row {row}", value)
            return
        for row, (number, line) in enumerate(chain([first], lines), 1):
            origin = f"{path}, row {row}" + (f" (line {number})" if number != row else "")
            yield _json_row(origin, _parse_json(line.rstrip(), path, number))


def _parse_json(text: str, path: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: invalid JSON: {error.msg}. "
            "The file must hold one object on each line, or one list of objects"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, from line {first_line}: invalid JSON: {error}") from None


def _json_row(origin: str, value: Any) -> tuple[str, Record]:
    if not isinstance(value, dict):
        raise InputError(f'{origin}: a row must be a JSON object, such as {{"prompt": "..."}}')
    return origin, value


def _parquet_rows(path: str) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with open(path, "rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            # The option makes pyarrow several times slower, with or without maps.
            maps = "lossy" if any("map<" in str(kind) for kind in table.schema_arrow.types) else None
            batches = table.iter_batches(batch_size=1024)
            records = chain.from_iterable(batch.to_pylist(maps_as_pydicts=maps) for batch in batches)
            for row, record in enumerate(records, 1):
                yield f"{path}, row {row}", _without_filled_nulls(record)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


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


def _csv_rows(path: str) -> Rows:
    for row, record in table_rows(path):
        yield f"{path}, row {row}", record


_READERS = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".parquet": _parquet_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
}
