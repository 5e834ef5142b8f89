"""Puts a file's rows under our column names, and checks that each has what the run will ask of it."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from distrl.compiler.plan.experiment import Data
from distrl.runtime import progress
from distrl.runtime.data.files import Record, endings_of, read_rows
from distrl.runtime.data.formats import FORMATS, OPTIONAL, FileRow, read_row, with_input
from distrl.runtime.data.unread import refuse_unread
from distrl.runtime.data.values import BadRow, at_row, is_missing, keys_like, present
from distrl.runtime.errors import InputError

_FLAGS = {"true": 1.0, "false": 0.0}


@dataclass
class RowReader:
    """For one file, or for some of its rows."""

    data: Data
    columns: tuple[str, ...]  # of the format, which the file's first row decides
    seen: set[str] = field(default_factory=set)  # our names that `columns` has found a value for

    @classmethod
    def for_file(cls, path: str, data: Data, origin: str, first: Record) -> "RowReader":
        with at_row(origin):
            return cls(data, _format(first | _mapped(first, data), data, path))

    def read(self, origin: str, record: Record) -> FileRow:
        """Changes the record."""
        data, columns = self.data, self.columns
        progress.advance()
        with at_row(origin):
            if data.columns:
                record |= (mapped := _mapped(record, data))
                self.seen.update(mapped)
            if not columns:  # workers alone read it, as it is
                row = FileRow(origin, record, (), {})
            else:
                _rename(record, (*columns, *OPTIONAL, *self._needed))
                aside = _take_aside(record, data) if data.columns else {}
                _join_input(record, data)
                row = _with_arguments(read_row(origin, record, data.kind, columns), data)
                refuse_unread(row, data.kind, columns, data.columns, self._needed)
                record |= aside
            _check_needs(record, data)
        numbers_of(row, data)
        return row

    @cached_property
    def _needed(self) -> list[str]:
        wanted = (*self.data.needs.values(), *self.data.nullable.values())
        return [name for of_reward in wanted for column in of_reward for name in column.split("|")]


def read_records(path: str, data: Data) -> Iterator[FileRow]:
    reader, names = None, dict[str, None]()
    for origin, record in read_rows(path):
        reader = reader or RowReader.for_file(path, data, origin, record)
        yield reader.read(origin, record)
        names = dict.fromkeys(record)
    if reader is None:
        raise InputError(f"{path} has no rows")
    require_mapped(path, data, reader.seen, names)


def require_mapped(path: str, data: Data, seen: Collection[str], names: Iterable[str]) -> None:
    """After a file's last row."""
    for ours, theirs in data.columns.items():
        if ours not in seen:
            has = present(dict.fromkeys(names, True))
            raise InputError(f"{path}: `columns` takes `{ours}` from `{theirs}`, which no row has. {has}")


def _with_arguments(row: FileRow, data: Data) -> FileRow:
    """In the record, so that episodes and reward models get them too."""
    if data.chat_template_kwargs and row.places:
        own = row.record.get("chat_template_kwargs")
        row.record["chat_template_kwargs"] = data.chat_template_kwargs | (own if isinstance(own, dict) else {})
    return row


def made_up_row(origin: str, record: Record, data: Data) -> FileRow:
    """The record has our column names, as those of drawn prompts do."""
    with at_row(origin):
        if "prompt" not in record:
            raise BadRow(f"it needs `prompt`. {present(record)}")
        row = _with_arguments(read_row(origin, dict(record), "prompts", ("prompt",)), data)
        _check_needs(row.record, data)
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
    header = "The first line must name the columns. " if endings_of(path)[0] in (".csv", ".tsv") else ""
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
