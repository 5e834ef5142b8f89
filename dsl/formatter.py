"""Lays a file out in the one standard way. It changes white space and surplus commas alone.

Which entries share a line, and where blank lines group them, is the user's choice.
"""

from distrl.dsl.outline import pieces
from distrl.dsl.parser import with_keywords
from distrl.dsl.source import Source
from distrl.dsl.tokens import VALUE_ENDS, Token, tokenize

_INDENT = "  "
_OPENERS = ("_LBRACE", "LPAR", "LSQB")
_CLOSERS = ("RBRACE", "RPAR", "RSQB")


def formatted(source: Source) -> str:
    """The source must have no syntax error."""
    lines = _lines(_marked(tokenize(source)))
    written: list[str] = []
    opened: list[tuple[Token, int]] = []  # each open bracket, with the indentation of its line
    for index, line in enumerate(lines):
        if not line:
            after_opener = index == 0 or _last_code(lines[index - 1]) in _OPENERS
            before_closer = index + 1 == len(lines) or lines[index + 1][0].type in _CLOSERS
            written += [] if after_opener or before_closer else [""]
            continue
        depth = opened[-1][1] + (line[0].type not in _CLOSERS) if opened else 0
        text = _INDENT * depth
        previous = None
        for token in line:
            in_brackets = bool(opened) and opened[-1][0].type != "_LBRACE"
            text += (_gap(previous, token, in_brackets) if previous else "") + token.text.rstrip()
            if token.type in _OPENERS:
                opened.append((token, depth))
            elif token.type in _CLOSERS:
                depth = opened.pop()[1]
            previous = token
        written.append(text)
    return "".join(line + source.newline for line in written)


def _marked(tokens: list[Token]) -> list[Token]:
    """Tells keywords from names, and signs from subtractions."""
    kinds = {}
    for piece in pieces(tokens):
        before = ""
        for token in with_keywords(piece.tokens):
            before = kinds[token.span.start] = (
                "SIGN" if token.type == "MINUS" and before not in VALUE_ENDS else token.type
            )
    return [token._replace(type=kinds.get(token.span.start, token.type)) for token in tokens]


def _lines(tokens: list[Token]) -> list[list[Token]]:
    """A block that spans lines has its braces at a line's end and start. Blank lines come one at a time."""
    spanning = _spanning_braces(tokens)
    lines: list[list[Token]] = [[]]
    brackets = 0
    for index, token in enumerate(tokens):
        following = tokens[index + 1].type if index + 1 < len(tokens) else "_NL"
        brackets += (token.type in ("LPAR", "LSQB")) - (token.type in ("RPAR", "RSQB"))
        if token.type == "_COMMA" and (following in _CLOSERS or (not brackets and following in ("_NL", "COMMENT"))):
            continue
        if token.type == "_NL":
            if lines[-1] or (len(lines) > 1 and lines[-2]):
                lines.append([])
            continue
        if token.type == "_LBRACE" and not lines[-1]:
            while not lines[-1]:
                lines.pop()
            if lines[-1][-1].type == "COMMENT":
                lines.append([])
        if token.type == "RBRACE" and index in spanning and lines[-1]:
            lines.append([])
        lines[-1].append(token)
        if token.type == "_LBRACE" and index in spanning and following not in ("_NL", "COMMENT"):
            lines.append([])
    while lines and not lines[-1]:
        lines.pop()
    return lines


def _spanning_braces(tokens: list[Token]) -> set[int]:
    spanning: set[int] = set()
    opened: list[int] = []
    last_line_end = -1
    for index, token in enumerate(tokens):
        if token.type == "_NL":
            last_line_end = index
        elif token.type == "_LBRACE":
            opened.append(index)
        elif token.type == "RBRACE" and (start := opened.pop()) < last_line_end:
            spanning |= {start, index}
    return spanning


def _last_code(line: list[Token]) -> str:
    return next((token.type for token in reversed(line) if token.type != "COMMENT"), "")


def _gap(left: Token, right: Token, in_brackets: bool) -> str:
    if right.type == "COMMENT":
        # Wider gaps line comments up with one another.
        return " " * max(2, right.span.start - left.span.end)
    touching = (
        left.type in ("LPAR", "LSQB", "_DOT", "_FIELD", "SIGN")
        or right.type in ("RPAR", "RSQB", "_DOT", "_FIELD", "_COMMA", "_COLON")
        or (left.type == "NAME" and right.type in ("LPAR", "LSQB"))
        or (left.type == "_COLON" and in_brackets)
    )
    return "" if touching else " "
