"""Writes users' text so that all of it can be seen, with or without colour, and none of it acts on the terminal."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich.text import Text

from distrl.runtime.redaction import redacted

if TYPE_CHECKING:
    from distrl.runtime.inspection.tokens import Token

LEGEND = "⟦trained⟧  ⟪special token⟫  ↵ line break  ⇥ tab  ␣ space"
_MARKS = "⟦⟧⟪⟫↵⇥␣"
_WHITE = {"\n": "↵\n", "\t": "⇥"}
_HIDDEN_SPACES = re.compile(r"^ +| +(?=↵|$)| {2,}", re.MULTILINE)  # one between words shows by itself
_GUTTER = Text("  │ ", "dim")


def plain(text: str) -> str:
    """For a message, which may quote a name or a traceback."""
    return "".join(each if each.isprintable() or each == "\n" else _code(each) for each in redacted(text))


def visible(text: str) -> str:
    """Marks that the text itself holds are written as codes, so that each mark is ours."""
    shown = (_WHITE.get(it) or (it if it.isprintable() and it not in _MARKS else _code(it)) for it in redacted(text))
    return _HIDDEN_SPACES.sub(lambda spaces: "␣" * len(spaces[0]), "".join(shown))


def marked(tokens: Sequence["Token"]) -> Text:
    text = Text()
    for trained, run in groupby(tokens, lambda token: token.trained):
        part = Text(style="green" if trained else "")
        for special, alike in groupby(run, lambda token: token.special):
            texts = [token.text for token in alike]
            if special:
                part.append("".join(f"⟪{visible(each)}⟫" for each in texts), "bold")
            else:
                part.append(visible("".join(texts)))
        text.append(Text.assemble("⟦", part, "⟧", style="green") if trained else part)
    return text


def listed(tokens: Sequence["Token"]) -> Text:
    """A line for each token: its position, its id and its text."""
    lines = (Text.assemble((f"{at:>5} {it.id:>7}  ", "dim"), marked([it])) for at, it in enumerate(tokens))
    return Text("\n").join(Text("").join(line.split("\n")) for line in lines)


def quoted(text: Text) -> Text:
    """Behind a bar, so that no line of it passes for one of ours."""
    return Text("\n").join(Text.assemble(_GUTTER, line) for line in text.split("\n"))


def _code(character: str) -> str:
    return f"‹U+{ord(character):04X}›"  # noqa: RUF001
