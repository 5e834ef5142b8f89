"""Reads the values of a row: by a name as people type it, and as text, a switch or a structure saved as text."""

import ast
import json
import re
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from distrl.runtime.data.files import Record
from distrl.runtime.errors import InputError

# NumPy prints no commas between the items of an array. The first two branches skip strings.
_ITEM_GAP = re.compile(r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")|(?<=})\s+(?={)""")
_NUMBERS = (int, float, Decimal)
_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


class BadRow(Exception):
    """What is wrong with a row, for a caller that knows where the row is from. It never quotes the row's values."""


@contextmanager
def at_row(origin: str) -> Iterator[None]:
    try:
        yield
    except BadRow as problem:
        raise InputError(f"{origin}: {problem}") from None


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """With each text changed, however deep, and in keys too."""
    if isinstance(value, dict):
        return {with_texts(key, change): with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def keys_like(record: Record, name: str) -> tuple[str, ...]:
    """The name if it is a key, and otherwise the keys that differ from it as `Ground Truth` from `ground_truth`."""
    return (name,) if name in record else _keys_like(tuple(record), name)


@lru_cache(4096)  # most rows have the keys of the one before
def _keys_like(keys: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(key for key in keys if _folded(key) == _folded(name))


@lru_cache(4096)
def _folded(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and not isinstance(value, bool)


def is_missing(value: Any) -> bool:
    return value is None or value != value  # data frames write a missing value as NaN


def has_value(record: Record, column: str) -> bool:
    value = record.get(column)
    if value is None:
        return False
    return not is_missing(value) and (value.strip() if isinstance(value, str) else value) not in ("", "[]", [], {})


def number_text(number: Any) -> str:
    # Spreadsheets and data frames save whole numbers as floats.
    return str(number).removesuffix(".0") if isinstance(number, float) else str(number)


def as_text(value: Any, place: str, wanted: str = "text") -> str:
    if is_number(value):
        return number_text(value)
    if not isinstance(value, str):
        found = "an empty list" if value == [] else f"of the type {type(value).__name__}"
        raise BadRow(f"{place} must be {wanted}, and is {found}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"{place} has half of a surrogate pair at character {error.start + 1}") from None
    return value


def as_switch(value: Any, place: str) -> bool:
    switch = _SWITCHES.get(str(value).strip().lower().removesuffix(".0"))
    if switch is None:
        raise BadRow(f"{place} must be 0 or 1, or true or false")
    return switch


def parsed(value: Any) -> Any:
    """What a text holds, as JSON or as Python prints it. Any other value, or text, stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            tree = ast.parse(_ITEM_GAP.sub(lambda match: match[1] or ",", value.strip()), mode="eval")
            return ast.literal_eval(_WithoutNumpy().visit(tree))
    return value


class _WithoutNumpy(ast.NodeTransformer):
    """A data frame read from Parquet prints an inner list as `array([..], dtype=object)`, and a gap as `nan`."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node

    def visit_Dict(self, node: ast.Dict) -> Any:
        node.values = [ast.Constant(None) if getattr(it, "id", "") == "nan" else self.visit(it) for it in node.values]
        return node


def common_length(first: str, second: str) -> int:
    return bisect(range(min(len(first), len(second))), False, key=lambda at: first[: at + 1] != second[: at + 1])


def present(record: Record) -> str:
    names = [name for name, value in record.items() if value is not None]
    return f"The row has {', '.join(f'`{name}`' for name in names) or 'no values'}"
