"""Expands a word: its quotes, variables, arithmetic and commands."""

import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from tree_sitter import Node

from distrl.compiler.importers.verl.marks import UNKNOWN, UNSET, cause_of_doubt, known_part, unknown, unset
from distrl.compiler.importers.verl.shell.arithmetic import Arithmetic
from distrl.compiler.importers.verl.shell.syntax import Word, parse, parts, source

_QUOTES = ("string", "raw_string", "ansi_c_string")
_SUBSTITUTIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_CASES: dict[str, Callable[[str], str]] = {
    ",,": str.lower,
    "^^": str.upper,
    "^": lambda text: text[:1].upper() + text[1:],
}
BLANKS = " \t\n"
_OPTION = re.compile(r"[+~-]*[\w.@-]+=")  # no file has such a name, so the shell leaves its wildcards alone
_SEVERAL = re.compile(r"[*?]|/.*\[.+]|\{.*(?:,|\.\.).*}")
_LONGEST_EDITED = 2000  # a pattern is tried at every length
_LONGEST_PATTERN = 500


class _Piece(NamedTuple):
    text: str
    kind: Literal["plain", "quoted", "substituted", "break"]


class Expander:
    def __init__(self, output_of: Callable[[Node], str], assign: Callable[[str, list[str]], None]) -> None:
        # A plain variable is an array of one, "@" holds the arguments, and "name[key]" an associative array's item.
        # "ANY_*" and "SLURM_*" hold the doubt about variables that the script has not been seen to set.
        self.variables: dict[str, list[str]] = {}
        self.associative: set[str] = set()
        self._output_of, self._assign = output_of, assign
        self._arithmetic = Arithmetic(
            lambda node: self.text([node]),
            lambda name: "".join(self.get(name)[:1]),
            lambda name, value: assign(name, [value]),
        )

    def get(self, name: str) -> list[str]:
        if name in self.variables:
            return self.variables[name]
        doubts = self.variables.get("SLURM_*" * name.startswith("SLURM_")) or self.variables.get("ANY_*", [])
        return [unknown(f"${name}, which {cause_of_doubt(doubt)} may set") for doubt in doubts]

    def fields(self, word: Word) -> list[str]:
        if len(word) == 1 and (ends := re.fullmatch(r"\{(\d{1,4})\.\.(\d{1,4})}", source(word[0]))):
            return [str(number) for number in range(int(ends[1]), int(ends[2]) + 1)]
        fields: list[list[_Piece]] = [[]]
        for text, kind in self._word(word):
            if kind == "break":
                fields.append([])
                continue
            first, *others = self._split(text) if kind == "substituted" else [text]
            fields[-1] += [_Piece(first, kind)] * (bool(first) or kind == "quoted")
            for separator, other in zip(others[::2], others[1::2], strict=True):
                fields[-1] += [_Piece("", kind)] * bool(separator.strip(BLANKS))  # "a,,b" has an empty field
                fields.append([_Piece(other, kind)] * bool(other))
        return [_field(pieces) for pieces in fields if pieces]

    def text(self, word: Word) -> str:
        return _joined(self._word(word))

    def pattern(self, word: Word) -> str:
        return _glob(self._word(word))

    def arithmetic(self, nodes: list[Node], written: str) -> str:
        return self._arithmetic.text(nodes, written)

    def position(self, index: str) -> int | None:
        text = index if re.fullmatch(r"-?\d+", index) else "".join(self.variables.get(index, ["?"])[:1])
        return int(text) if re.fullmatch(r"-?\d{1,9}", text) else None

    @property
    def _separators(self) -> str:
        return (self.variables.get("IFS") or [BLANKS])[0]

    def _split(self, text: str) -> list[str]:
        """The fields, and the separators between them."""
        separators = self._separators
        if separators.strip(BLANKS) and (doubt := UNKNOWN.search(separators + text)):
            return [doubt[0]]
        blank = "|".join(each for each in BLANKS if each in separators) or "(?!)"
        other = "|".join(re.escape(each) for each in separators if each not in BLANKS) or "(?!)"
        return re.split(f"((?:{blank})*(?:{other})(?:{blank})*|(?:{blank})+)", text)

    def _starred(self, values: list[str], subscript: str) -> list[str]:
        separator = self._separators if UNKNOWN.search(self._separators) else self._separators[:1]
        return [separator.join(values)] if subscript == "*" and values else values

    def _word(self, word: Word) -> Iterator[_Piece]:
        for node in word:
            active = node.type in _QUOTES + _SUBSTITUTIONS
            yield from self._active(node, False) if active else self._span(node, node.start_byte, node.end_byte, False)

    def _span(self, node: Node, start: int, end: int, quoted: bool) -> Iterator[_Piece]:
        """Whatever is no quotation or substitution is plain text, however the grammar has cut it."""
        for inner in _actives(node):
            if start <= inner.start_byte and inner.end_byte <= end:
                yield from _literal(source(node, start, _start(inner)), quoted)
                yield from self._active(inner, quoted)
                start = inner.end_byte
        rest = source(node, start, end)
        # The grammar leaves some patterns whole, with their variables.
        if not quoted and re.search(r"""(?<!\\)(?:\$[\w{]|["'])""", rest) and (word := _word_in(rest)):
            yield from self._word(word)
        else:
            yield from _literal(rest, quoted)

    def _active(self, node: Node, quoted: bool) -> Iterator[_Piece]:
        text = source(node).lstrip()
        match node.type:
            case "string":
                if not re.fullmatch(r'"\$(?:@|\{@[^}]*}|\{\w+\[@][^}]*})"', text):  # which may be no field at all
                    yield _Piece("", "quoted")
                yield from self._span(node, _start(node) + 1, node.end_byte - 1, True)
            case "raw_string" if quoted:  # inside "${X:-'$Y'}", these quotes are text
                yield from self._word(_word_in(f'"{text}"')) if '"' not in text else [_Piece(text, "quoted")]
            case "raw_string":
                yield _Piece(text[1:-1], "quoted")
            case "ansi_c_string":
                escapes = {"n": "\n", "t": "\t", "'": "'", "\\": "\\"}
                yield _Piece(re.sub(r"\\(.)", lambda it: escapes.get(it[1], unknown(text)), text[2:-1]), "quoted")
            case "command_substitution" if text.startswith("$(("):  # arithmetic, which the grammar mistook
                word = [each for each in _word_in(text) if each.type == "arithmetic_expansion"]
                yield _Piece(self.text(word) or unknown(text), "quoted")
            case "command_substitution":
                yield from _fields([self._output_of(node)], quoted)
            case "arithmetic_expansion":
                yield _Piece(self.arithmetic(parts(node), text), "quoted")
            case "simple_expansion":
                name = re.match(r"\$(\d|\w+|.?)(.*)", text, re.DOTALL)
                assert name
                values = self._or_unset(name[1], self._values(name[1], None))
                yield from _fields(self._starred(values, name[1]), quoted)
                yield from _literal(name[2], quoted)
            case _:
                yield from self._braced(node, quoted)

    def _braced(self, node: Node, quoted: bool) -> Iterator[_Piece]:
        text = source(node).lstrip()
        head = re.match(r"\$\{([#!](?!}))?(\w+|[@*#?])(?:\[([^]]+)])?(:?[-=+?]|//?|##?|%%?|,,|\^\^?|:|(?=}$))", text)
        if head is None:
            yield _Piece(unknown(text), "quoted")
            return
        prefix, name, index, action = head.groups()
        start, end = _start(node) + len(head[0].encode()), node.end_byte - 1
        if prefix == "!":
            name = "".join(self.variables.get(name, [])) if index is None else "?"
        if index and index not in "@*":
            index = self.text(_word_in(index)) if re.search("[$\"']", index) else index
        values = self._values(name, index)
        if prefix == "#" and (index or name) in "@*":
            values = _uncounted(values) or [str(len(values))]
        elif prefix == "#":
            values = values if UNKNOWN.search("".join(values)) else [str(len(known_part("".join(values))))]
        elif action[-1:] in ("-", "=", "+", "?"):
            present = bool(UNSET.sub("", "".join(values))) if action[0] == ":" else bool(values)
            if action[-1] == "+" and values and UNKNOWN.fullmatch(values[0]):
                values = values[:1]
            elif present == (action[-1] == "+") and action[-1] in "-+":
                for piece in self._span(node, start, end, quoted):
                    yield piece._replace(kind="substituted") if piece.kind == "plain" else piece
                return
            elif not present and action[-1] != "+":
                missing = unknown(f"${name}, which is not set")
                values = [missing if action[-1] == "?" else _joined(self._span(node, start, end, quoted))]
                self._assign(name, values)
        elif action == ":":
            values = self._sliced(values, name, index, _joined(self._span(node, start, end, False)), text)
        elif action:
            values = [self._edited(value, action, node, start, end) for value in values]
        elif index is None:
            values = self._or_unset(name, values)
        yield from _fields(self._starred(values, index or name), quoted)

    def _or_unset(self, name: str, values: list[str]) -> list[str]:
        return values if values or name in "@*" or name in self.variables else [unset(name)]

    def _values(self, name: str, index: str | None) -> list[str]:
        arguments = self.variables["@"]
        if name in ("@", "*"):
            return arguments
        if name == "#":
            return _uncounted(arguments) or [str(len(arguments))]
        if name == "-":
            return ["hB"]  # not interactive, which ends most .bashrc files early
        if name.isdecimal() and name != "0":
            return arguments[int(name[:9]) - 1 :][:1]
        if not re.fullmatch(r"\w+", name) or (name in self.associative and (index or "@") in "@*"):
            return [unknown(f"${name}")]
        if name in self.associative:
            return [str(index)] if UNKNOWN.search(str(index)) else self.get(f"{name}[{index}]")
        values = self.get(name)
        if index in ("@", "*"):
            return values
        if (position := self.position(index or "0")) is None:
            return [unknown(f"${{{name}[{index}]}}")]
        return _uncounted(values[:position] if position >= 0 else values[position:]) or values[position:][:1]

    def _sliced(self, values: list[str], name: str, index: str | None, operand: str, written: str) -> list[str]:
        offset, *length = (self.position(each.strip()) for each in operand.split(":"))
        size = length[0] if length else 10**9
        if offset is None or size is None or size < 0 or any(map(UNKNOWN.search, values)):
            return [unknown(written)]
        if (index or name) in "@*":
            return values[max(offset - 1, 0) if name in "@*" and offset >= 0 else offset :][:size]
        return [known_part("".join(values))[offset:][:size]]

    def _edited(self, value: str, action: str, node: Node, start: int, end: int) -> str:
        if UNKNOWN.search(value) or UNSET.fullmatch(value):
            return value
        value = known_part(value)
        if action in _CASES:
            return _CASES[action](value)
        if action[0] == "/":
            old = re.split(r"(?<!\\)/", source(node, start, end))[0]
            if re.search(r"[*?[]|^[#%]|^$", old):
                return unknown(source(node))
            middle = start + len(old.encode())
            spans = (start, middle), (min(middle + 1, end), end)
            old, new = (_joined(self._span(node, *span, False)) for span in spans)
            return old if UNKNOWN.search(old) else value.replace(old, new, -1 if action == "//" else 1)
        pattern = _glob(self._span(node, start, end, False))
        if UNKNOWN.search(pattern) or len(value) > _LONGEST_EDITED:
            return unknown(source(node))
        sizes = sorted(range(len(value) + 1), reverse=len(action) == 2)
        if action[0] == "#":
            return next((value[size:] for size in sizes if fnmatchcase(value[:size], pattern)), value)
        ends = (len(value) - size for size in sizes)
        return next((value[:end] for end in ends if fnmatchcase(value[end:], pattern)), value)


def _actives(node: Node) -> Iterator[Node]:
    for child in node.children:
        yield from [child] if child.type in _QUOTES + _SUBSTITUTIONS else _actives(child)


def _start(node: Node) -> int:
    """Inside quotes, the grammar counts the blanks before a node as its own."""
    return node.end_byte - len((node.text or b"").lstrip())


def _word_in(text: str) -> Word:
    """The text as one word, if it is one that has quotes or substitutions."""
    statements = parts(parse(f"word={text}", lenient=True))
    value = statements[0].child_by_field_name("value") if len(statements) == 1 else None
    is_active = value and (value.type in _QUOTES + _SUBSTITUTIONS or next(_actives(value), None))
    return [value] if value and is_active and source(value) == text else []


def _literal(text: str, quoted: bool) -> Iterator[_Piece]:
    for part in filter(None, re.split(r"(\\.)", text, flags=re.DOTALL)):
        if part[0] != "\\" or len(part) != 2:
            yield _Piece(part, "quoted" if quoted else "plain")
        elif part != "\\\n":
            yield _Piece(part if quoted and part[1] not in '$`"\\' else part[1], "quoted")


def _fields(values: list[str], quoted: bool) -> Iterator[_Piece]:
    for index, value in enumerate(values):
        yield from [_Piece(" ", "break")] * bool(index)
        yield _Piece(value, "quoted" if quoted else "substituted")


def _field(pieces: list[_Piece]) -> str:
    """Which files a pattern matches is known only where the script runs."""
    text = _joined(pieces)
    active = (each.replace("{", "") if kind == "substituted" else each for each, kind in pieces if kind != "quoted")
    if not _OPTION.match(text) and _SEVERAL.search(known_part("".join(active))[:_LONGEST_PATTERN]):
        return unknown(f"what {text} expands to")
    return text


def _uncounted(values: list[str]) -> list[str]:
    """An item that is wholly unknown may stand for any number of them."""
    return [value for value in values if UNKNOWN.fullmatch(value)][:1]


def _joined(pieces: Iterable[_Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def _glob(pieces: Iterator[_Piece]) -> str:
    return "".join(re.sub(r"[*?[]", r"[\g<0>]", text) if kind == "quoted" else text for text, kind in pieces)
