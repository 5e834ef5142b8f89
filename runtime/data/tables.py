"""Reads comma, semicolon and tab-separated text. Every cell stays text: inferring types would turn "007" into 7."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from distrl.runtime.errors import InputError

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


def table_rows(path: str) -> Iterator[tuple[int, dict[str, str | None]]]:
    lines = Path(path).read_text(encoding="utf-8-sig").strip("\n").split("\n")
    delimiter = max("\t,;" if path.lower().endswith(".tsv") else ",;\t", key=_QUOTED.sub("", lines[0]).count)
    unquoted = delimiter == "\t" and _written_without_quoting(lines, path)
    rows = iter([line.split("\t") for line in lines]) if unquoted else _quoted_rows(lines, delimiter, path)
    names = [name.strip() for name in next(rows)]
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


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _quoted_rows(lines: list[str], delimiter: str, path: str) -> Iterator[list[str]]:
    csv.field_size_limit(2**31 - 1)
    # A header such as "prompt, answer" shows that the space belongs to the separator.
    padded = f"{delimiter} " in _QUOTED.sub("", lines[0])
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    row = 0
    try:
        for cells in reader:
            yield cells
            row += 1
    except csv.Error as error:
        cause = "a quote is opened and never closed"
        if "end of data" not in str(error):
            cause = 'a cell goes on after its closing quote. Put all of it in quotes, and write each of its own as ""'
        raise InputError(f"{path}, {f'row {row}' if row else 'the header'}: {cause}") from None


def _written_without_quoting(lines: list[str], path: str) -> bool:
    """Spreadsheets and data frames quote cells between tabs as in CSV. Scripts and databases write them as they are."""
    header, *rows = [line.split("\t") for line in lines]
    opened = [(row, cell) for row, cells in enumerate(rows, 1) for cell in cells if cell.startswith('"')]
    others = [cell for cells in rows for cell in cells if not cell.startswith('"')]
    even = all(len(cells) == len(header) or _is_blank(cells) for cells in rows)
    if not opened or not even or any(name.startswith('"') for name in header):
        return False
    if any(_QUOTED.fullmatch(cell) and '""' in cell[1:-1] for _, cell in opened):  # only quoting doubles a mark
        return False
    try:
        quoted = [cells for cells in _quoted_rows(lines, "\t", path) if not _is_blank(cells)]
    except InputError:
        return True
    if any(len(cells) != len(header) for cells in quoted):
        return True
    if not all(_QUOTED.fullmatch(cell) for _, cell in opened):  # a quote that takes in tabs or lines
        if len(header) == 1:
            return False
    elif any('"' in cell for cell in others):  # quoting would have put this cell in quotes too
        return True
    elif all("," in cell for _, cell in opened) and not any("," in cell for cell in others):  # as Excel quotes
        return False
    raise InputError(
        f"{path}, row {opened[0][0]}: a cell begins with a quote, and nothing in the file shows whether the marks are "
        "part of its text. Put the header's names in quotes if they are not, or save the file as CSV or JSON Lines"
    )
