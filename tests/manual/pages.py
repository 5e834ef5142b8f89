"""The manual's pages, and the code blocks in them.

A block's language says what it is: none or `dsl` for a spec or a part of one, `sh` for commands, and `text` for output.
`title="NAME"` makes it a file that the reader saves. A comment on the line above can say that its command `fails`,
that it `needs a GPU`, or that it `replaces in FILE` the declaration of the same name.
"""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
_GENERATED = "<!-- Generated from here on"
_FENCE = re.compile(r'^(?:<!-- ([^\n]*) -->\n)?```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.M | re.S)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    heading: str
    note: str
    language: str
    title: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def written_part(page):
    """The generated reference has tests of its own."""
    return page.read_text(encoding="utf-8").partition(_GENERATED)[0]


def blocks_of(page):
    text, blocks = written_part(page), []
    for found in _FENCE.finditer(text):
        before = text[: found.start()]
        heading = re.findall(r"^#+ (.*)", _FENCE.sub("", before), re.M)[-1]
        note, language, title, body = found.groups("")
        blocks.append(Block(page, before.count("\n") + 1, heading, note, language or "dsl", title, body))
    assert 2 * len(blocks) == text.count("```"), f"{page.name} has a fence that the tests cannot read"
    return blocks


def all_blocks(*languages):
    return [block for page in PAGES for block in blocks_of(page) if block.language in languages]


def replaced(spec, declaration):
    """The spec, with a one-line declaration in place of the one that has its header."""
    header = re.escape(declaration.partition("{")[0])
    text, count = re.subn(rf"^{header}.*\n", lambda _: declaration, spec, flags=re.M)
    assert count == 1, declaration
    return text
