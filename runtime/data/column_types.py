"""A column that has text in some rows and numbers in others is read as text in all."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from distrl.runtime.data.files import Record
from distrl.runtime.data.values import is_missing, is_number, number_text

Column = tuple[Any, ...]  # the keys that lead to it
_TEXT, _NUMBER, _NAN = 1, 2, 4


class Census:
    """The types in each column of the rows that it has seen."""

    def __init__(self) -> None:
        self._found: dict[Column, int] = defaultdict(int)

    def count(self, record: Record, within: Column = ()) -> None:
        for key, value in record.items():
            if isinstance(value, str):
                self._found[(*within, key)] |= _TEXT
            elif isinstance(value, dict):
                self.count(value, (*within, key))
            elif is_number(value):
                self._found[(*within, key)] |= _NAN if is_missing(value) else _NUMBER

    def add(self, other: "Census") -> None:
        for column, types in other._found.items():
            self._found[column] |= types

    @property
    def mixed(self) -> list[Column]:
        return [column for column, types in self._found.items() if types > _TEXT and types & _TEXT]

    @property
    def notes(self) -> list[str]:
        names = (".".join(map(str, column)) for column in self.mixed if self._found[column] & _NUMBER)
        return [f"`{name}` mixes text and numbers, so its numbers are read as text" for name in names]


def as_text_in(record: Record, columns: Iterable[Column]) -> None:
    for *within, key in columns:
        holder: Any = record
        for outer in within:
            holder = holder.get(outer) if isinstance(holder, dict) else None
        if isinstance(holder, dict) and is_number(value := holder.get(key)):
            holder[key] = None if is_missing(value) else number_text(value)
