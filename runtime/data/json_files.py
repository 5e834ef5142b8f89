"""Reads an object on each line, or one list of objects, without holding the file.

pyarrow's JSON reader would refuse a column that mixes "7" and 7, and turn text that looks like a date into one.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from distrl.runtime.errors import InputError

# A row's number, its line if it is still text, the text or its value, and its length.
Item = tuple[int, int | None, Any, int]

_WINDOW = 2**20
_LONGEST_ROW = 2**28  # beyond this, a quote or a bracket was left open
_SPACE = re.compile(r"\s*")


def json_items(file: IO[str], path: str) -> Iterator[Item]:
    line = 1
    while (start := file.read(1)).isspace():
        line += start == "\n"
    if start == "[":  # either ending is used for either form
        yield from _List(file, path, line).items()
        return
    row, text = 0, start + file.readline()
    while text:
        if not text.isspace():
            row += 1
            yield row, line, text, len(text)
        line, text = line + 1, file.readline()


def parse_line(text: str, path: str, line: int) -> Any:
    try:
        # Files that were joined each bring their byte-order mark.
        return json.loads(text.rstrip().removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        if text.startswith("version https://git-lfs"):
            raise InputError(f"{path} is only a Git LFS pointer: run `git lfs pull`") from None
        raise _invalid(path, line, error.colno, error.msg) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, from line {line}: invalid JSON: {error}") from None


class _List:
    """After its opening bracket."""

    def __init__(self, file: IO[str], path: str, line: int) -> None:
        self._file, self._path = file, path
        self._text, self._at = "[", 1
        self._line, self._column = line, 0  # of the text's start

    def items(self) -> Iterator[Item]:
        row, sign = 0, "]" if self._next() == "]" else ","
        while sign == ",":
            row += 1
            yield row, None, *self._value()
            sign = self._next()
            if sign not in (",", "]"):
                raise self._fault(self._at, "Expecting ',' delimiter")
            self._at += sign == ","
        self._at += 1
        if self._next():
            raise self._fault(self._at, "Extra data")

    def _value(self) -> tuple[Any, int]:
        self._next()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # Only a fault at the window's end, or in a text that runs up to it, can be mended by reading on.
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not is_cut or len(self._text) > _LONGEST_ROW or not self._read_on():
                    raise self._fault(error.pos, error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._fault(self._at, str(error)) from None
            else:
                start, self._at = self._at, end
                return value, end - start

    def _next(self) -> str:
        """The first character that is no space. There is none at the file's end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def _read_on(self) -> bool:
        if not (more := self._file.read(max(_WINDOW, len(self._text) - self._at))):
            return False
        self._line, self._column = self._place(self._at)
        self._text, self._at = self._text[self._at :] + more, 0
        return True

    def _place(self, at: int) -> tuple[int, int]:
        breaks = self._text.count("\n", 0, at)
        return self._line + breaks, at - self._text.rfind("\n", 0, at) - 1 if breaks else self._column + at

    def _fault(self, at: int, cause: str) -> InputError:
        line, column = self._place(at)
        return _invalid(self._path, line, column + 1, cause)


def _invalid(path: str, line: int, column: int, cause: str) -> InputError:
    return InputError(
        f"{path}, line {line}, column {column}: invalid JSON: {cause}. "
        "The file must hold one object on each line, or one list of objects"
    )
