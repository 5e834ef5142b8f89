"""What constant expressions evaluate to."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from distrl.dsl.source import Span

Dimension = Literal["size", "duration", "bandwidth", "speed"]

_SIZES = {"B": 1} | {
    f"{prefix}{infix}B": base**power
    for power, prefix in enumerate("KMGTP", 1)
    for infix, base in (("", 1000), ("i", 1024))
}
UNITS: dict[Dimension, dict[str, float]] = {
    "size": dict(_SIZES),
    "duration": {"us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600},
    "bandwidth": {
        f"{prefix}{unit}ps": 1000**power / bits
        for power, prefix in enumerate("KMGT", 1)
        for unit, bits in (("b", 8), ("B", 1))
    },
    "speed": {f"{prefix}FLOPS": 1000**power for power, prefix in enumerate("GTP", 3)},
}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})


class Word(NamedTuple):
    """A bare word that is no parameter: a choice, or the name of a declaration."""

    name: str
    span: Span


class Quantity(NamedTuple):
    amount: float  # in bytes, seconds, bytes a second or FLOP a second
    dimension: Dimension


class PoolSlice(NamedTuple):
    pool: str
    start: int | None  # None where it is not written; a whole pool has neither end
    stop: int | None
    span: Span


class Devices(NamedTuple):
    """A slice of a pool, or a sum of pools and slices."""

    slices: tuple[PoolSlice, ...]


class Quoted(str):
    """Text that remembers the folder of the file that holds it, in case it is a path."""

    folder: Path = Path()

    @property
    def is_url(self) -> bool:
        return bool(re.match(r"[A-Za-z][\w+.-]+://", self))

    @property
    def path(self) -> str:
        """The absolute path that it names."""
        return os.path.abspath(self.folder / os.path.expanduser(self.replace("\0", "")))


def quoted(text: str, folder: Path) -> Quoted:
    result = Quoted(text)
    result.folder = folder
    return result


class Symbol(NamedTuple):
    """A function or class in a Python file, written "file.py:name"."""

    file: str  # absolute
    name: str


def symbol(text: Quoted) -> Symbol | None:
    file, _, name = text.rpartition(":")
    return Symbol(quoted(file, text.folder).path, name) if file.endswith(".py") and name.isidentifier() else None


# A percentage is a plain number: 5% is 0.05.
Value = bool | int | float | Quoted | Word | Quantity | Devices | list["Value"]


def plain(value: Value) -> object:
    """The value as JSON holds it."""
    match value:
        case list():
            return [plain(item) for item in value]
        case Word():
            return value.name
        case Quantity():
            return value.amount
        case Devices():
            return written(value)
        case str():
            return str(value)
    return value


def written(value: object) -> str:
    """The value as a spec writes it. A plain `str` is taken to be written that way already."""
    match value:
        case bool():
            return "true" if value else "false"
        case Quoted():
            return f'"{value.translate(_ESCAPES)}"'
        case Word():
            return value.name
        case Quantity(amount, dimension):
            exact = [
                (len(text := f"{amount / size:g}") + len(unit), text + unit)
                for unit, size in UNITS[dimension].items()
                if float(f"{amount / size:g}") * size == amount
            ]
            unit, size = next(iter(UNITS[dimension].items()))
            return min(exact)[1] if exact else f"{amount / size}{unit}"
        case Devices():
            return " + ".join(
                pool if start is None and stop is None else f"{pool}[{start or 0}:{'' if stop is None else stop}]"
                for pool, start, stop, _ in value.slices
            )
        case list() | tuple():
            return f"[{', '.join(map(written, value))}]"
        case float():
            return repr(value).replace("e-0", "e-")
    return str(value)
