"""Cuts a text into tokens. Nothing but white space is lost, and what has no meaning becomes a `STRAY` token."""

import re
from typing import NamedTuple

from distrl.dsl.source import Source, Span

OPENERS = {"LPAR": "RPAR", "LSQB": "RSQB"}
VALUE_ENDS = ("NAME", "NUMBER", "TEXT", "RPAR", "RSQB")
CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019\u00ab\u00bb"
DIGITS = r"(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

_WORD = r"[^\W\d]\w*"
_PATTERNS = {
    "_NL": r"\r\n|\r|\n",
    "SPACE": r"[^\S\r\n]+|\A\ufeff",
    "NAME": _WORD,
    "NUMBER": rf"{DIGITS}(?:%|{_WORD})?",
    "COMMENT": r"#[^\r\n]*",
    "TEXT": r'"(?:[^"\\\r\n]|\\[^\r\n])*+"',
    "COMPARISON": r"[<>=!]=|[<>]",
    "SIGN": r"[-+*=:,.{}()\[\]]|/(?![/*])",
    # Text in the wrong quotes, or a comment in another language's style, is one mistake whatever it holds.
    "STRAY": "|".join(
        (
            rf"""['{CURLY_QUOTES}][^"'{CURLY_QUOTES}\r\n]*["'{CURLY_QUOTES}]""",
            rf""""[^"{CURLY_QUOTES}\r\n]*[{CURLY_QUOTES}]""",
            r'"(?:[^\r\n]*[^\r\n} ])?',
            r"/[/*][^\r\n]*",
            r".",
        )
    ),
}
_TOKEN = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _PATTERNS.items()))
_SIGNS = {
    "=": "_EQUAL",
    ":": "_COLON",
    ",": "_COMMA",
    ".": "_DOT",
    "{": "_LBRACE",
    "}": "RBRACE",
    "(": "LPAR",
    ")": "RPAR",
    "[": "LSQB",
    "]": "RSQB",
    "+": "PLUS",
    "-": "MINUS",
    "*": "STAR",
    "/": "SLASH",
}


class Token(NamedTuple):
    type: str  # the grammar's name for it
    text: str
    span: Span


def tokenize(source: Source, start: int = 0) -> list[Token]:
    return [
        Token(_SIGNS[match[0]] if kind == "SIGN" else kind, match[0], Span(source, *match.span()))
        for match in _TOKEN.finditer(source.text, start)
        if (kind := match.lastgroup or "") != "SPACE"
    ]
