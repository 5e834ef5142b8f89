"""The columns that a pipeline computes with."""

import math
from contextlib import suppress

from distrl.runtime.data.files import Record
from distrl.runtime.data.records import lookup
from distrl.runtime.data.values import present
from distrl.runtime.errors import InputError

_FLAGS = {"true": 1.0, "false": 0.0}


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
