"""What a chat template writes around the contents of some sequence of roles."""

import re
from dataclasses import dataclass

Marked = tuple[str, tuple[tuple[int, int], ...]]  # a text, and its trained characters

_REASONING = re.compile(r"think>|/(no_?)?think")
_SLOT = re.compile("\ue001(\\d+)\ue002")


def slot(turn: int) -> str:
    """A content that stands for any."""
    return f"\ue001{turn}\ue002"


def is_ordinary(content: str) -> bool:
    """Templates trim, and act on tags: at a content's start, and those for reasoning anywhere."""
    is_trimmed = bool(content) and not (content[0].isspace() or content[-1].isspace())
    return is_trimmed and content[0] not in "<[" and not ("think" in content and _REASONING.search(content))


@dataclass(frozen=True)
class Frame:
    pieces: list[str]  # before each content, and after the last
    ending: str  # the last piece, once a trained turn has been closed
    spans: list[tuple[int, int, int]]  # each trained turn, and how far its span reaches before and after its content

    @classmethod
    def of(cls, turns: int, rendered: str, text: str, spans: tuple[tuple[int, int], ...]) -> "Frame | None":
        """From a conversation of slots. None unless each is written once, in its order."""
        parts, slots = _SLOT.split(rendered), list(_SLOT.finditer(text))
        if parts[1::2] != list(map(str, range(turns))) or _SLOT.split(text)[:-1] != parts[:-1]:
            return None
        held = [[at for at, it in enumerate(slots) if start <= it.start() and it.end() <= end] for start, end in spans]
        if any(len(each) != 1 for each in held):
            return None
        reaches = [
            (at, slots[at].start() - it[0], it[1] - slots[at].end()) for (at,), it in zip(held, spans, strict=True)
        ]
        return cls(parts[::2], text[slots[-1].end() :], reaches)

    def fill(self, contents: list[str], rendered: str) -> Marked | None:
        """None unless the template has written just these contents in this frame."""
        text, ends = "", []
        for piece, content in zip(self.pieces, contents, strict=False):
            text += piece + content
            ends.append(len(text))
        if rendered != text + self.pieces[-1]:
            return None
        spans = tuple((ends[at] - len(contents[at]) - before, ends[at] + after) for at, before, after in self.spans)
        return text + self.ending, spans
