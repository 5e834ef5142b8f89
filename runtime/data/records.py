"""Puts a file's rows under our column names, and checks that each has what the run will ask of it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from distrl.compiler.plan.experiment import Data
from distrl.runtime import progress
from distrl.runtime.data.files import Record, read_rows
from distrl.runtime.data.formats import FORMATS, OPTIONAL, FileRow, read_row, with_input
from distrl.runtime.data.unread import refuse_unread
from distrl.runtime.data.values import BadRow, is_missing, is_number, keys_like, number_text, present
from distrl.runtime.errors import InputError

_FLAGS = {"true": 1.0, "false": 0.0}


def read_records(path: str, data: Data) -> Iterator[FileRow]:
    columns, unseen = None, dict(data.columns)
    wanted = (*data.needs.values(), *data.nullable.values())
    needed = [name for of_reward in wanted for column in of_reward for name in column.split("|")]
    for origin, record in read_rows(path):
        progress.advance()
        try:
            if data.columns:
                mapped = _mapped(record, data)
                record |= mapped
                unseen = {ours: theirs for ours, theirs in unseen.items() if ours not in mapped}
            if columns is None:
                columns = _format(record, data, path)
            if not columns:  # workers alone read it, as it is
                row = FileRow(origin, record, (), {})
            else:
                _rename(record, (*columns, *OPTIONAL, *needed))
                aside = _take_aside(record, data) if data.columns else {}
                _join_input(record, data)
                row = read_row(origin, record, data.kind, columns)
                refuse_unread(row, data.kind, columns, data.columns, needed)
                record |= aside
            _check_needs(record, data)
        except BadRow as problem:
            raise InputError(f"{origin}: {problem}") from None
        numbers_of(row, data)
        yield row
    if columns is None:
        raise InputError(f"{path} has no rows")
    if unseen:
        ours, theirs = unseen.popitem()
        raise InputError(f"{path}: `columns` takes `{ours}` from `{theirs}`, which no row has. {present(record)}")


def made_up_row(origin: str, record: Record, data: Data) -> FileRow:
    """The record has our column names, as those of drawn prompts do."""
    try:
        if "prompt" not in record:
            raise BadRow(f"it needs `prompt`. {present(record)}")
        row = read_row(origin, dict(record), "prompts", ("prompt",))
        _check_needs(row.record, data)
    except BadRow as problem:
        raise InputError(f"{origin}: {problem}") from None
    numbers_of(row, data)
    return row


def numbers_of(row: FileRow, data: Data) -> dict[str, float]:
    """The columns that the pipeline computes with."""
    return {column: number_in(row.record, column, row.origin) for column in data.numeric}


def number_in(record: Record, column: str, origin: str) -> float:
    """A CSV file has its numbers and flags as text."""
    if (value := lookup(record, column)) is None or value == "":
        raise InputError(
            f"{origin}: the pipeline computes with the column `{column}`, which has no value. {present(record)}"
        )
    with suppress(TypeError, ValueError, OverflowError):
        number = _FLAGS[flag] if (flag := str(value).strip().lower()) in _FLAGS else float(value)
        if math.isfinite(number):
            return number
    raise InputError(f"{origin}: the pipeline computes with the column `{column}`, and {value!r:.60} is no number")


def lookup(record: Record, column: str) -> Any:
    """A column's value, or None. `a.b` is nested, and `x|y` is the first of the two that has a value."""
    for name in column.split("|"):
        value = _get(record, name)
        if value is None and "." in name:
            value = record
            for key in name.split("."):
                value = _get(value, key) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def unify_types(records: list[Record], prefix: str = "") -> list[str]:
    """Makes text of the numbers in columns that hold text elsewhere, and names those columns."""
    changed = []
    for column in dict.fromkeys(key for record in records for key in record):
        values = [record.get(column) for record in records]
        if nested := [value for value in values if isinstance(value, dict)]:
            changed += unify_types(nested, f"{prefix}{column}.")
        kinds = set(map(type, values))
        if str in kinds and not kinds <= {str, type(None)}:
            if any(is_number(value) and not is_missing(value) for value in values):
                changed.append(f"{prefix}{column}")
            for record, value in zip(records, values, strict=True):
                if is_number(value):
                    record[column] = None if is_missing(value) else number_text(value)
    return changed


def _get(record: Record, name: str) -> Any:
    keys = keys_like(record, name)
    return record[keys[0]] if len(keys) == 1 else None


@lru_cache(1024)
def _spelt_as_ours(keys: tuple[str, ...], names: tuple[str, ...]) -> bool:
    return all(keys_like(dict.fromkeys(keys), name) in ((), (name,)) for name in names)


def _rename(record: Record, names: tuple[str, ...]) -> None:
    if _spelt_as_ours(tuple(record), names):
        return
    for name in names:
        keys = keys_like(record, name)
        if len(keys) > 1:
            raise BadRow(f"`{keys[0]}` and `{keys[1]}` could both be `{name}`: choose one with `columns`")
        if keys and keys[0] != name:
            record[name] = record.pop(keys[0])


def _mapped(record: Record, data: Data) -> Record:
    """Some rows may lack a column that no format needs, such as a system prompt."""
    found = {}
    for ours, theirs in data.columns.items():
        if (value := lookup(record, theirs)) is not None or len(keys_like(record, theirs)) == 1:
            found[ours] = value
        elif ours not in OPTIONAL and any(ours in columns for columns in FORMATS[data.kind]):
            raise BadRow(f"`columns` takes `{ours}` from `{theirs}`, which is missing. {present(record)}")
    return found


def _take_aside(record: Record, data: Data) -> Record:
    """A column that `columns` gives another name is not read for the model under its own."""
    renamed = {key for theirs in data.columns.values() for key in keys_like(record, theirs)} - data.columns.keys()
    return {name: record.pop(name) for name in ("system", "input", "history") if name in renamed}


def _join_input(record: Record, data: Data) -> None:
    """Alpaca's instruction is only half of a question, also when it is taken as a plain prompt."""
    if data.columns.get("prompt", "").casefold() == "instruction" and isinstance(record["prompt"], str):
        record["prompt"] = with_input(record, record["prompt"])


def _format(record: Record, data: Data, path: str) -> tuple[str, ...]:
    if data.model is None:
        return ()
    formats = sorted(FORMATS[data.kind], key=lambda columns: -len(data.columns.keys() & columns))
    for columns in formats:
        if all(keys_like(record, column) for column in columns):
            return columns
    wanted = ", or ".join(" and ".join(f"`{column}`" for column in columns) for columns in formats)
    header = "The first line must name the columns. " if path.lower().endswith((".csv", ".tsv")) else ""
    raise BadRow(
        f"{data.kind} need {wanted}. {present(record)}. {header}"
        f'To use another name, write `columns {{ {formats[0][0]} = "NAME" }}`'
    )


def _check_needs(record: Record, data: Data) -> None:
    for role, columns in data.needs.items():
        for column in columns:
            if is_missing(lookup(record, column)):
                names = " or ".join(f"`{name}`" for name in column.split("|"))
                raise BadRow(f"`{role}` needs a value for {names}. {present(record)}")
