"""Writes a spec's blocks. A `str` is written as it is, so whatever comes from the script must be `Quoted`."""

from collections.abc import Iterable, Mapping

from distrl.dsl.values import written

Entries = dict[str, object]  # a dict is a nested block, and None or an empty block is left out


def block(head: str, entries: Mapping[str, object]) -> str:
    return braces(head, _entries(entries))


def braces(head: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{head} {{", *(f"  {part}" for line in lines for part in line.split("\n")), "}"])


def call(function: str, *values: object, **named: object) -> str:
    return f"{function}({', '.join([*map(written, values), *_entries(named)])})"


def unless(value: object, default: object) -> object:
    """None in place of a value that the language has anyway."""
    return None if value == default else value


def scaled(weight: float, term: str) -> str:
    return term if weight == 1 else f"{written(weight)} * {term}"


def _entries(entries: Mapping[str, object]) -> list[str]:
    lines = []
    for key, value in entries.items():
        if not isinstance(value, dict):
            lines += [f"{key} = {written(value)}"] * (value is not None)
        elif inner := _entries(value):
            lines.append(f"{key} {{ {', '.join(inner)} }}")
    return lines
