"""Decides the conditions of `[`, `[[` and `test`. None means that only running the script could."""

import operator
import re
from fnmatch import fnmatchcase
from os.path import exists, expanduser, isdir, isfile, join

from distrl.compiler.importers.verl.marks import UNKNOWN, known_part

Truth = bool | None

FILES = {"-e": exists, "-f": isfile, "-d": isdir}
_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_WHOLE = re.compile(r"-?\d{1,18}")


def both(left: Truth, right: Truth) -> Truth:
    return False if left is False or right is False else left and right


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def either(left: Truth, right: Truth) -> Truth:
    return negated(both(negated(left), negated(right)))


def holds(words: list[str], folder: str, patterns: bool = False) -> Truth:
    """With `patterns`, as in `[[`, the right side of `==` is a glob."""
    for joins, joined in ((("||", "-o"), either), (("&&", "-a"), both)):
        depth = 0
        for index, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in joins and index and not depth:
                return joined(holds(words[:index], folder, patterns), holds(words[index + 1 :], folder, patterns))
    match words:
        case ["!", first, *rest]:
            return negated(holds([first, *rest], folder, patterns))
        case ["(", *inner, ")"]:
            return holds(inner, folder, patterns)
    if any(map(UNKNOWN.search, words)):
        return None
    match [known_part(word) for word in words]:
        case []:
            return False
        case ["-z", text]:
            return not text
        case ["-n", text] | [text]:
            return bool(text)
        case [test, path] if test in FILES:
            return bool(path) and FILES[test](join(folder, expanduser(path)))
        case [left, "=" | "==" | "!=" as test, right]:
            return (fnmatchcase(left, right) if patterns else left == right) == (test != "!=")
        case [left, "=~", right] if re.fullmatch(r"\^?[\w|()/-]*\$?", right) and right.count("(") == right.count(")"):
            return bool(re.search(right, left)) if right.find("(") <= right.find(")") else None
        case [left, test, right] if test in _NUMBERS and _WHOLE.fullmatch(left) and _WHOLE.fullmatch(right):
            return bool(_NUMBERS[test](int(left), int(right)))
        case _:
            return None
