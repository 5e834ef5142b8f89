"""Reads text with commas, semicolons, tabs or bars between cells. Each stays text: a type would turn "007" into 7."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, dropwhile, islice
from typing import IO

from distrl.runtime.errors import InputError

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)
_NAME = re.compile(r"[^\W\d][\w .-]{0,39}")
_USUAL_NAMES = {"prompt", "question", "problem", "instruction", "messages", "conversations", "chosen", "text", "answer"}
_TITLE_LINES = 10


def table_rows(
    opened: Callable[[], AbstractContextManager[IO[str]]], path: str, tabs_first: bool
) -> Iterator[tuple[int, dict[str, str | None]]]:
    def lines(skipped: int) -> Iterator[str]:
        with opened() as file:
            yield from islice(dropwhile(lambda it: not it.strip(), (it.rstrip("\n") for it in file)), skipped, None)

    start = list(islice(lines(0), _TITLE_LINES)) or [""]
    hint = _EXCEL_HINT.fullmatch(start[0])
    if hint:
        start = start[1:] or [""]
    delimiters = hint[1] if hint else "\t,;|" if tabs_first else ",;\t|"
    _refuse_title(start, delimiters, path)
    delimiter, skipped = _delimiter_of(start[0], delimiters), int(bool(hint))
    unquoted = delimiter == "\t" and _written_without_quoting(lambda: lines(skipped), path)
    rows = (line.split("\t") for line in lines(skipped)) if unquoted else _quoted_rows(lines(skipped), delimiter, path)
    names = [name.strip() for name in next(rows, [])]
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{path}: the header has two columns called `{repeated}`")
    for row, cells in enumerate(rows, 1):
        if _is_blank(cells):
            continue
        if [cell.strip().lstrip("\ufeff").strip('"') for cell in cells] == names:
            raise InputError(
                f"{path}, row {row}: it repeats the header, as when files are joined. Delete it, or list the files in "
                "`path`"
            )
        if len(cells) != len(names):
            raise InputError(
                f"{path}, row {row}: it has {len(cells)} cells and the header has {len(names)}. The first line must "
                f"name the columns, cells are separated by {delimiter!r}, and a cell that holds one, or a line break, "
                "needs quotes"
            )
        yield row, {name: cell or None for name, cell in zip(names, cells, strict=True) if name}


def _delimiter_of(header: str, delimiters: str) -> str:
    return max(delimiters, key=_QUOTED.sub("", header).count)


def _refuse_title(start: list[str], delimiters: str, path: str) -> None:
    """A header stands below the first line if that names no usual column, and has less in it or a usual name."""
    cells = [[it.strip(' "').lower() for it in line.split(_delimiter_of(line, delimiters))] for line in start]
    first, *others = ([cell for cell in line if cell] for line in cells)
    for below, names in enumerate(others if _USUAL_NAMES.isdisjoint(first) else (), 1):
        is_wider = len(first) <= 1 < len(names) and all(len(it) <= 1 for it in others[: below - 1])
        if all(map(_NAME.fullmatch, names)) and (is_wider or _USUAL_NAMES.intersection(names)):
            above = "line" if below == 1 else f"{below} lines"
            raise InputError(
                f"{path} seems to have a title above its header, `{start[below].strip():.80}`. "
                f"The first line must name the columns, so delete the {above} before that one"
            )


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _quoted_rows(lines: Iterator[str], delimiter: str, path: str) -> Iterator[list[str]]:
    csv.field_size_limit(2**31 - 1)
    header = next(lines, "")
    # A header such as "prompt, answer" shows that the space belongs to the separator.
    padded = f"{delimiter} " in _QUOTED.sub("", header)
    ended = (f"{line}\n" for line in chain([header], lines))
    row = 0
    try:
        for cells in csv.reader(ended, delimiter=delimiter, skipinitialspace=padded, strict=True):
            yield cells
            row += 1
    except csv.Error as error:
        cause = "a quote is opened and never closed"
        if "end of data" not in str(error):
            cause = 'a cell goes on after its closing quote. Put all of it in quotes, and write each of its own as ""'
        raise InputError(f"{path}, {f'row {row}' if row else 'the header'}: {cause}") from None


def _written_without_quoting(lines: Callable[[], Iterator[str]], path: str) -> bool:
    """Spreadsheets and data frames quote cells between tabs as in CSV. Scripts and databases write them as they are."""
    rows = (line.split("\t") for line in lines())
    header, first_opened = next(rows), 0
    whole = commas = True  # in all the cells that open with a quote
    other_quotes = other_commas = False  # in any other
    for row, cells in enumerate(rows, 1):
        if len(cells) != len(header) and not _is_blank(cells):
            return False
        for cell in cells:
            if not cell.startswith('"'):
                other_quotes, other_commas = other_quotes or '"' in cell, other_commas or "," in cell
                continue
            is_whole = bool(_QUOTED.fullmatch(cell))
            if is_whole and '""' in cell[1:-1]:  # only quoting doubles a mark
                return False
            first_opened, whole, commas = first_opened or row, whole and is_whole, commas and "," in cell
    if not first_opened or any(name.startswith('"') for name in header):
        return False
    try:
        if any(len(cells) != len(header) and not _is_blank(cells) for cells in _quoted_rows(lines(), "\t", path)):
            return True
    except InputError:
        return True
    if not whole:  # a quote that takes in tabs or lines
        if len(header) == 1:
            return False
    elif other_quotes:  # quoting would have put that cell in quotes too
        return True
    elif commas and not other_commas:  # as Excel quotes
        return False
    raise InputError(
        f"{path}, row {first_opened}: a cell begins with a quote, and nothing in the file shows whether the marks are "
        "part of its text. Put the header's names in quotes if they are not, or save the file as CSV or JSON Lines"
    )
