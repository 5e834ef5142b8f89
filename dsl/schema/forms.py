"""The forms that a key's value can take. Each reads a value for pydantic, and describes itself for people."""

import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import CoreSchema, core_schema

from distrl.dsl.source import Span
from distrl.dsl.values import (
    UNITS,
    Devices,
    Dimension,
    PoolSlice,
    Quantity,
    Quoted,
    Value,
    Word,
    plain,
    quoted,
    symbol,
)
from distrl.dsl.wording import listing, with_article


class Mismatch(ValueError):
    """A value does not have its key's form."""

    def __init__(self, form: "Form", value: Value, *, out_of_range: bool = False, help: str | None = None) -> None:
        self.form = form
        self.value = value
        self.out_of_range = out_of_range
        self.help = help


class Form:
    description: str
    words: tuple[str, ...] = ()  # the bare words that it takes
    refers_to: str | None = None  # the keyword of the declarations that it can name
    takes_text = False

    def read(self, value: Value) -> Any:
        raise NotImplementedError

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self.read)


class Whole(Form):
    def __init__(self, least: int = 1, most: int = 10**12) -> None:
        self.least = least
        self.most = most
        self.description = f"a whole number from {least}" + (f" to {most:,}" if most < 10**12 else "")

    def read(self, value: Value) -> int:
        if isinstance(value, bool) or not isinstance(value, int | float) or value != int(value):
            raise Mismatch(self, value)
        if not self.least <= value <= self.most:
            limit = f"the most is {self.most:,}" if value > self.most else None
            raise Mismatch(self, value, out_of_range=True, help=limit)
        return int(value)


class StepsOrShare(Whole):
    def __init__(self) -> None:
        super().__init__(0)
        self.description = "a whole number of steps, or a share of the run below `100%`"

    def read(self, value: Value) -> Any:
        if isinstance(value, float) and value == 1:
            raise Mismatch(self, value, out_of_range=True, help="for one step, write `1`")
        return value if isinstance(value, float) and 0 < value < 1 else super().read(value)


class Real(Form):
    def __init__(
        self,
        *,
        least: float | None = None,
        above: float | None = None,
        most: float | None = None,
        below: float | None = None,
    ) -> None:
        self.least, self.above, self.most, self.below = least, above, most, below
        bounds = {"of at least": least, "above": above, "at most": most, "below": below}
        stated = " and ".join(f"{words} {bound:,}" for words, bound in bounds.items() if bound is not None)
        self.description = f"a number {stated}".strip()

    def read(self, value: Value) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise Mismatch(self, value)
        if (
            (self.least is not None and value < self.least)
            or (self.above is not None and value <= self.above)
            or (self.most is not None and value > self.most)
            or (self.below is not None and value >= self.below)
        ):
            raise Mismatch(self, value, out_of_range=True)
        return float(value)


class Measure(Form):
    def __init__(self, dimension: Dimension, example: str, *, zero: bool = False) -> None:
        self.dimension: Dimension = dimension
        self.zero = zero
        self.description = f"a {dimension} such as `{example}`"

    def read(self, value: Value) -> float:
        if not isinstance(value, Quantity) or value.dimension != self.dimension:
            raise Mismatch(self, value, help=f"its units are {listing(UNITS[self.dimension])}")
        amount = round(value.amount) if self.dimension == "size" else float(value.amount)
        if amount < 0 or (amount == 0 and not self.zero):
            raise Mismatch(self, value, out_of_range=True, help="write an amount above zero")
        return amount


class Flag(Form):
    description = "`true` or `false`"
    words = ("true", "false")

    def read(self, value: Value) -> bool:
        if not isinstance(value, bool):
            raise Mismatch(self, value)
        return value


class Choice(Form):
    def __init__(self, *words: str, aliases: Mapping[str, str] | None = None) -> None:
        self.words = words
        self.aliases = aliases or {}
        self.description = listing(words, "or")

    def read(self, value: Value) -> str:
        if not isinstance(value, Word) or (word := self.aliases.get(value.name, value.name)) not in self.words:
            raise Mismatch(self, value)
        return word


class Line(Form):
    """Text, which is never empty."""

    description = "text in quotes"
    takes_text = True

    def read(self, value: Value) -> Any:
        if not isinstance(value, Quoted):
            raise Mismatch(self, value)
        if not value:
            raise Mismatch(self, value, out_of_range=True, help="it cannot be empty")
        return self.convert(value)

    def convert(self, text: Quoted) -> object:
        return str(text)


class _MaybePath(Line):
    """It keeps its file's folder, since only the compiler can tell whether it is a path."""

    def convert(self, text: Quoted) -> object:
        return text


class Origin(_MaybePath):
    description = "a hub id or a folder, in quotes"


class FilePath(Line):
    description = "a path in quotes"

    def convert(self, text: Quoted) -> object:
        return text.path


class Location(Line):
    description = "a file, a folder, a glob or a URL, in quotes"

    def convert(self, text: Quoted) -> object:
        if text.is_url:
            return str(text)
        # A folder's own name is never a pattern.
        pattern = glob.has_magic(text) and not os.path.exists(text.path)
        return quoted(text, Path(glob.escape(os.path.abspath(text.folder)))).path if pattern else text.path


class Template(_MaybePath):
    description = "a file's path, or the text itself, in quotes"


class RoleOrUrl(Form):
    description = "the name of a generator, or a URL in quotes"
    takes_text = True

    def read(self, value: Value) -> str:
        if isinstance(value, Word):
            return value.name
        if not (isinstance(value, Quoted) and value.lower().startswith(("http://", "https://"))):
            raise Mismatch(self, value)
        return str(value)


class PythonName(Line):
    description = 'text such as `"file.py:name"`'

    def convert(self, text: Quoted) -> object:
        if (found := symbol(text)) is None:
            raise Mismatch(self, text)
        return found


class WandbProject(Line):
    description = '`"project"` or `"team/project"`'

    def convert(self, text: Quoted) -> object:
        names = text.split("/")
        if len(names) > 2 or not all(0 < len(name) <= 128 for name in names) or set(text) & set("\\#?%:"):
            help = "Weights & Biases allows 128 characters in a name, and none of `/ \\ # ? % :`"
            raise Mismatch(self, text, out_of_range=True, help=help)
        return str(text)


class Variable(Form):
    """Text for the environment or a label, where people also write numbers."""

    description = "text in quotes, or a whole number"
    takes_text = True

    def read(self, value: Value) -> str:
        if isinstance(value, bool) or not isinstance(value, Quoted | int) or "\0" in str(value):
            raise Mismatch(self, value)
        return str(value)


class Constant(Form):
    """Anything that Python code can be given."""

    def __init__(self, *, words_as_text: bool = False) -> None:
        self.words_as_text = words_as_text
        self.description = "a number, text in quotes, `true`, `false` or a list"
        self.takes_text = True

    def read(self, value: Value) -> object:
        if isinstance(value, list):
            return [self.read(item) for item in value]
        if isinstance(value, Devices) or (isinstance(value, Word) and not self.words_as_text):
            raise Mismatch(self, value)
        return plain(value)


class Reference(Form):
    def __init__(self, keyword: str) -> None:
        self.refers_to = keyword
        self.description = f"the name of {with_article(keyword)}"

    def read(self, value: Value) -> str:
        if not isinstance(value, Word):
            raise Mismatch(self, value)
        return value.name


class Placement(Form):
    description = "a pool, a slice such as `main[0:4]`, or a sum of them"
    refers_to = "pool"

    def read(self, value: Value) -> tuple[PoolSlice, ...]:
        if isinstance(value, Word):
            return (PoolSlice(value.name, None, None, value.span),)
        if not isinstance(value, Devices):
            raise Mismatch(self, value)
        return value.slices


class Many(Form):
    """A list. With `single`, one item may stand without brackets: `wrapped` then makes it a list of one."""

    def __init__(
        self, item: Form, *, single: bool = False, wrapped: bool = True, empty: bool = False, length: int | None = None
    ) -> None:
        self.item, self.single, self.wrapped, self.empty, self.length = item, single, wrapped, empty, length
        self.words, self.takes_text = item.words, item.takes_text
        of_length = f" of {length}" if length else ""
        self.description = (
            f"{item.description}, or a list of them" if single else f"a list{of_length} (each {item.description})"
        )

    def read(self, value: Value) -> object:
        if not isinstance(value, list):
            if not self.single:
                raise Mismatch(self, value)
            return (self.item.read(value),) if self.wrapped else self.item.read(value)
        if (not value and not self.empty) or self.length not in (None, len(value)):
            raise Mismatch(self, value, out_of_range=True, help=None if value else "the list cannot be empty")
        items = tuple(self.item.read(item) for item in value)
        return tuple(dict.fromkeys(items)) if self.words else items


class Several(Many):
    """Any of some choices, or `none`."""

    def __init__(self, *words: str) -> None:
        super().__init__(Choice(*words), empty=True)
        self.words = (*words, "none")
        self.description += ", `none`"

    def read(self, value: Value) -> object:
        return () if isinstance(value, Word) and value.name == "none" else super().read(value)


class OrWord(Form):
    """Another form, or one word such as `auto`."""

    def __init__(self, form: Form, word: str = "auto") -> None:
        self.form, self.word = form, word
        self.words = (*form.words, word)
        self.description = listing(self.words, "or") if isinstance(form, Flag) else f"{form.description}, or `{word}`"

    def read(self, value: Value) -> object:
        if isinstance(value, Word) and value.name == self.word:
            return self.word
        try:
            return self.form.read(value)
        except Mismatch as mismatch:
            if mismatch.value is value:
                mismatch.form = self
            raise


def references(value: Value) -> Sequence[tuple[str, Span]]:
    """The declarations that a value names."""
    if isinstance(value, Devices):
        return [(pool, span._replace(end=span.start + len(pool))) for pool, _, _, span in value.slices]
    return [value] if isinstance(value, Word) else []
