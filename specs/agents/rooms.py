"""A tool whose results the model cannot guess, and a reward for passing them on."""

import re
import zlib


def room_of(person: str) -> int:
    """Gives a person's room."""
    return 10 + zlib.crc32(person.encode()) % 90


def names_the_room(completion: str, person: str) -> float:
    return float(re.findall(r"\d+", completion) == [str(room_of(person))])
