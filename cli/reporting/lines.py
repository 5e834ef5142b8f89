"""Reads metrics.jsonl and samples.jsonl, which a run may be writing or may have left torn."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from distrl.runtime.errors import InputError


class Line(BaseModel):
    step: int


_Line = TypeVar("_Line", bound=Line)


def read_lines(path: Path, kind: type[_Line], warn: Callable[[str], None]) -> Iterator[_Line]:
    """One damaged line should not hide a whole run, so it is left out with a warning."""
    faults = []
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    # pydantic's own parser refuses the lone surrogates that sampled text can hold.
                    yield kind.model_validate(json.loads(line))
                except (ValueError, RecursionError) as error:
                    if not line.endswith(b"\n"):  # the run is writing it, and what follows is the rest of it
                        break
                    if line.strip():
                        faults.append(f"line {number}: {_cause(error)}")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if faults:
        others = f", with {len(faults) - 1} more" if faults[1:] else ""
        warn(f"{path}, {faults[0]}. It is left out{others}")


def finite(value: Any) -> float | None:
    """A browser's JSON has no NaN. True counts as 1."""
    return value + 0 if isinstance(value, int | float) and abs(value) < math.inf else None


def _cause(error: Exception) -> str:
    fault = error.errors()[0] if isinstance(error, ValidationError) else None
    if not fault or not fault["loc"]:
        return "it is not a JSON object"
    return f"`{fault['loc'][0]}` {'is missing' if fault['type'] == 'missing' else 'has a wrong value'}"
