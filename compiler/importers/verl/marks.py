"""What only running a script could tell stays in a text as a mark, which matters only if the spec needs that text."""

import re

UNSET = re.compile("\ue000([^\ue001]*)\ue001")  # a variable without a value, which the shell reads as empty
UNKNOWN = re.compile("\ue002([^\ue003]*)\ue003")

_SPACE = "\ue004"  # inside a mark, which must stay in one field


def unset(name: str) -> str:
    return f"\ue000{name}\ue001"


def unknown(reason: str) -> str:
    return f"\ue002{_SPACE.join(known_part(reason).split())}\ue003"


def cause_of_doubt(text: str) -> str | None:
    """What an unknown part of the text depends on."""
    return mark[1].replace(_SPACE, " ") if (mark := UNKNOWN.search(text)) else None


def known_part(text: str) -> str:
    return UNKNOWN.sub("", UNSET.sub("", text))
