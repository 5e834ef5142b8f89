"""Names the cause behind a token that the parser did not expect."""

import unicodedata

from distrl.dsl.checks import COLON_FOR_EQUALS, STRAY_CHARACTER, SYNTAX, UNCLOSED
from distrl.dsl.diagnostic import Diagnostic, Edit, Fix, Label, replacement
from distrl.dsl.tokens import CURLY_QUOTES, Token
from distrl.dsl.values import UNITS
from distrl.dsl.wording import closest, shortened

_LOOK_ALIKES = {"\u2212": "-", "\u2013": "-", "\u2014": "-", "\u2011": "-", "\u00d7": "*", ";": ","}
_VALUE_ENDS = ("NAME", "NUMBER", "TEXT", "RPAR", "RSQB", "RBRACE")


def stray(token: Token) -> Diagnostic:
    text, span = token.text, token.span
    if text[0] in "'" + CURLY_QUOTES or (len(text) > 1 and text[0] == '"' and text[-1] in CURLY_QUOTES):
        quotes = "curly quotes" if {text[0], text[-1]} & set(CURLY_QUOTES) else "single quotes"
        mended = f'"{text[1:-1]}"'
        fix = replacement(span, mended) if len(text) > 1 else None
        return STRAY_CHARACTER(f"text is in {quotes}", span, help='use straight double quotes: "', fix=fix)
    if text[0] == '"':
        return UNCLOSED("this text has no closing quote", span, help='end it with " on the same line')
    if text.startswith(("//", "/*")):
        fix = replacement(span._replace(end=span.start + 2), "#") if text[1] == "/" else None
        return STRAY_CHARACTER(f"`{text[:2]}` does not start a comment", span, help="comments start with `#`", fix=fix)
    if text.isascii() and text.isprintable():
        message = f"`{text}` has no meaning here"
    else:
        message = f"the character U+{ord(text):04X} ({unicodedata.name(text, 'unnamed').lower()}) has no meaning here"
    meant = _LOOK_ALIKES.get(text, unicodedata.normalize("NFKC", text))
    if meant != text:
        return STRAY_CHARACTER(message, span, help=f"write `{meant}`", fix=replacement(span, meant))
    helps = {
        "$": "a parameter is written by its bare name",
        "%": "a percentage has no space before its sign: `5%`",
        "\\": "a line may break inside `( )` and `[ ]`, with no backslash",
        "\0": "save the file as UTF-8",
    }
    return STRAY_CHARACTER(message, span, help=helps.get(text))


def unexpected(tokens: list[Token], index: int, expected: set[str]) -> Diagnostic:
    """`index` is past the last token when the declaration ends too early."""
    previous = tokens[max(index - 1, 0)]
    end = previous.span._replace(start=previous.span.end)
    token = tokens[index] if index < len(tokens) and tokens[index].type != "_NL" else Token("_NL", "", end)
    return _familiar(tokens, index, token, expected) or SYNTAX(
        f"expected {_wanted(expected)}, found {f'`{shortened(token.text)}`' if token.text else 'the end of the line'}",
        Label(token.span),
        help=_help(previous, token, expected),
    )


def _familiar(tokens: list[Token], index: int, token: Token, expected: set[str]) -> Diagnostic | None:
    """Habits from other languages."""
    before = tokens[max(index - 3, 0) : index]
    types = [found.type for found in before]
    # `device: h100` reads as the start of a block with a kind, so the parser stops later.
    for back in (0, 1, 2):
        at = index - back
        if 1 < at < len(tokens) and tokens[at].type == "_COLON" and tokens[at - 1].type == "NAME":
            starts_entry = tokens[at - 2].type in ("_NL", "_COMMA", "_LBRACE", "LPAR", "PARAM")
            if starts_entry and (back < 2 or "_LBRACE" in expected):
                return _colon(tokens[at - 1], tokens[at], tokens[at + 1 : at + 2])
    if token.type == "_LBRACE" and types[-2:] == ["NAME", "_EQUAL"]:
        fix = Fix("remove `=`", (Edit(token.span._replace(start=before[-2].span.end), " {"),))
        return SYNTAX("a block takes no `=`", before[-1].span, help=f"write `{before[-2].text} {{ ... }}`", fix=fix)
    if types[-1:] == ["NUMBER"] and any(token.text in units for units in UNITS.values()):
        span, joined = before[-1].span.to(token.span), before[-1].text + token.text
        message = "a space stands between a number and its unit"
        return SYNTAX(message, span, help=f"write `{joined}`", fix=replacement(span, joined))
    if token.type == "_DOT" and "_EQUAL" in expected and types[-1:] == ["NAME"]:
        help = f"nest it: `{before[-1].text} {{ key = value }}`"
        return SYNTAX("a key in a block has no dots", before[-1].span.to(token.span), help=help)
    if token.text == "==" and "_EQUAL" in expected:
        return SYNTAX("`==` compares; a key is set with `=`", token.span, fix=replacement(token.span, "="))
    return None


def _colon(key: Token, colon: Token, after: list[Token]) -> Diagnostic:
    message = f"`{key.text}` is followed by a colon `:`, as in YAML"
    if not after or after[0].type in ("_NL", "_LBRACE"):
        return COLON_FOR_EQUALS(message, colon.span, help=f"write `{key.text} = value`, or `{key.text} {{ ... }}`")
    gap = colon.span._replace(start=key.span.end, end=after[0].span.start)
    help = f"keys take an equals sign: `{key.text} = ...`"
    return COLON_FOR_EQUALS(message, colon.span, help=help, fix=Fix("write `=`", (Edit(gap, " = "),)))


def _wanted(expected: set[str]) -> str:
    if "NUMBER" in expected:
        return "a statement" if "EVERY" in expected else "a value"
    if "SERIES" in expected:
        return "`vary` or `grow`"
    if {"NAME", "RBRACE"} <= expected:
        return "a key or `}`"
    if "_EQUAL" in expected and "PLUS" not in expected:
        return "`=` or `{`" if "_LBRACE" in expected else "`=`"
    if {"_NL", "_COMMA"} <= expected:
        return "a comma or a new line"
    words = {
        "_IN": "`in`",
        "_LBRACE": "`{`",
        "RPAR": "`,` or `)`" if "_COMMA" in expected else "`)`",
        "RSQB": "`,` or `]`" if "_COMMA" in expected else "`]`",
        "_COLON": "`:`, as in `main[0:4]`",
        "$END": "the end of the line",
        "LPAR": "`(`",
        "TEXT": "a path in quotes",
    }
    return next((text for kind, text in words.items() if kind in expected), "a name")


def _help(previous: Token, token: Token, expected: set[str]) -> str | None:
    if "SERIES" in expected:
        return f"did you mean `{meant}`?" if (meant := closest(token.text, ("vary", "grow"))) else None
    if previous.type in ("PLUS", "MINUS", "STAR", "SLASH") and token.type == "_NL":
        return "a line may break only inside `( )` or `[ ]`"
    if token.type in ("PLUS", "STAR") and previous.type == "_NL":
        return "a line may break only inside `( )` or `[ ]`"
    if previous.type == token.type == "STAR":
        return "in the pipeline, a power is `pow(a, b)`"
    if token.type == "COMPARES":
        return "join two comparisons with `and`"
    if token.type == "_FIELD":
        return "only a name has fields: write `reward = judge.score(samples)`, and then `reward.format`"
    if expected == {"LPAR"}:
        return "a path or other text needs quotes, and a call needs `( )`"
    if token.type in ("SLASH", "_DOT") and "TEXT" in expected:
        return 'a path needs quotes: "..."'
    if token.type == "MINUS" and previous.type == "NAME":
        return "names are made of letters, digits and `_`"
    if previous.type in _VALUE_ENDS and token.type == "NAME" and "_COMMA" in expected:
        return f"add a comma before `{token.text}`"
    return None
