"""Splits a file's tokens into declarations by their brackets alone, so that one bad declaration spoils no other."""

from collections.abc import Iterator
from typing import NamedTuple

from distrl.dsl import limits
from distrl.dsl.checks import COMMA_IN_NUMBER, OVER_LIMIT, UNCLOSED
from distrl.dsl.diagnostic import Diagnostic, Edit, Fix, Label, replacement
from distrl.dsl.syntax import KEYWORDS
from distrl.dsl.tokens import OPENERS, Token

_OPERATORS = ("PLUS", "MINUS", "STAR", "SLASH", "COMPARISON")


class Piece(NamedTuple):
    """One declaration's tokens, without comments or the line ends that separate nothing."""

    tokens: list[Token]
    problems: list[Diagnostic]
    balanced: bool


def pieces(tokens: list[Token]) -> Iterator[Piece]:
    for run in _runs(_significant(tokens)):
        yield piece(run)


def _significant(tokens: list[Token]) -> list[Token]:
    kept: list[Token] = []
    for token in tokens:
        after_line_end = not kept or kept[-1].type == "_NL"
        if token.type == "_LBRACE" and kept and after_line_end:
            kept.pop()
        if token.type != "COMMENT" and not (token.type == "_NL" and after_line_end):
            kept.append(token)
    return kept


def _runs(tokens: list[Token]) -> Iterator[list[Token]]:
    """A declaration ends with its line or, if its brackets are open, where the next one starts."""
    start = depth = 0
    for index, token in enumerate(tokens):
        if token.type in ("_LBRACE", "LPAR", "LSQB"):
            depth += 1
        elif token.type in ("RBRACE", "RPAR", "RSQB"):
            depth -= 1
        elif token.type == "_NL":
            following = tokens[index + 1 : index + 4]
            indented = bool(following) and following[0].span.column > tokens[start].span.column
            # After a lost `{` or a surplus `}`, the block's other lines are not declarations.
            spills = bool(following) and (
                following[0].type == "RBRACE" or (indented and not _starts_declaration(following, indented=False))
            )
            if (depth == 0 and not spills) or _starts_declaration(following, indented):
                yield tokens[start:index]
                start, depth = index + 1, 0
    if rest := tokens[start : -1 if tokens and tokens[-1].type == "_NL" else None]:
        yield rest


def _starts_declaration(line: list[Token], indented: bool) -> bool:
    if len(line) < 2 or line[0].text not in KEYWORDS:
        return False
    if line[1].type == "_LBRACE":
        return not indented and line[0].text in ("pipeline", "sweep", "cluster", "health")
    if line[0].text == "import":
        return line[1].type == "TEXT"
    after_name = ("_EQUAL",) if line[0].text == "param" else ("_COLON", "_LBRACE")
    return not indented and len(line) == 3 and line[1].type == "NAME" and line[2].type in after_name


def piece(run: list[Token]) -> Piece:
    kept: list[Token] = []
    problems: list[Diagnostic] = []
    opened: list[Token] = []
    named: set[Token] = set()  # the parentheses in which an argument has been given by name
    # Indentation tells which brace of an unbalanced block is the odd one.
    misaligned: Token | None = None
    early: Token | None = None
    for index, token in enumerate(run):
        inner = opened[-1] if opened else None
        in_brackets = inner is not None and inner.type in OPENERS
        if token.type in ("_LBRACE", "RBRACE") and inner and in_brackets:
            return _spoilt(run, _never_closed(inner, token))
        if token.type in ("_LBRACE", *OPENERS):
            opened.append(token)
        elif token.type in ("RBRACE", "RPAR", "RSQB"):
            if inner is None or OPENERS.get(inner.type, "RBRACE") != token.type:
                if inner and in_brackets:
                    return _spoilt(run, _never_closed(inner, token))
                return _spoilt(run, _never_opened(early if early and token.type == "RBRACE" else token, run))
            opened.pop()
            if token.type == "RBRACE" and _indent(token) < _indent(inner):
                misaligned = misaligned or inner
            elif token.type == "RBRACE" and _indent(token) > _indent(inner):
                early = early or token
        elif token.type == "_EQUAL" and inner:
            named.add(inner)
        elif token.type == "_COMMA" and 0 < index < len(run) - 1 and len(problems) < limits.SYNTAX_ERRORS:
            separates = inner is not None and (inner.type == "LSQB" or (in_brackets and inner not in named))
            if problem := _comma_in_number(run[index - 1], token, run[index + 1], separates):
                problems.append(problem)
        if len(opened) > limits.NESTING:
            return _spoilt(run, OVER_LIMIT(f"brackets nest more than {limits.NESTING} deep", token.span))
        if not (token.type == "_NL" and in_brackets):
            kept.append(token)
    if opened:
        culprit = misaligned if misaligned and opened[-1].type == "_LBRACE" else opened[-1]
        return _spoilt(run, _never_closed(culprit, run[-1], at_end=culprit is opened[-1]))
    if excess := _excess_operator(kept):
        return _spoilt(run, OVER_LIMIT(f"an expression has more than {limits.OPERATORS} operators", excess.span))
    return Piece(kept, problems, balanced=True)


def _excess_operator(tokens: list[Token]) -> Token | None:
    """Bounds the syntax tree's depth. Of a list's items or a call's arguments, only the longest counts."""
    counts = [[0]]  # of each item so far, in each open bracket
    for token in tokens:
        if token.type in _OPERATORS or token.text in ("and", "or", "not"):
            counts[-1][-1] += 1
        elif token.type in ("_NL", "_COMMA", "_LBRACE"):
            counts[-1].append(0)
        elif token.type in OPENERS:
            counts.append([0])
        elif token.type in OPENERS.values():
            longest = max(counts.pop())
            counts[-1][-1] += longest
        if counts[-1][-1] > limits.OPERATORS:
            return token
    return None


def _spoilt(run: list[Token], problem: Diagnostic) -> Piece:
    return Piece(run, [problem], balanced=False)


def _indent(token: Token) -> int:
    """The width of the white space that starts the token's line."""
    source = token.span.source
    start = source.line_starts[token.span.line - 1]
    line = source.text[start : start + 200]
    return len(line) - len(line.lstrip(" \t"))


def _never_closed(opener: Token, reached: Token, *, at_end: bool = False) -> Diagnostic:
    noun, closer = {"{": ("brace", "}"), "(": ("parenthesis", ")"), "[": ("bracket", "]")}[opener.text]
    labels = [Label(opener.span, "opened here"), Label(reached.span, "still open here")]
    fix = None
    if at_end:
        end = reached.span._replace(start=reached.span.end)
        gap = "" if closer != "}" else " " if opener.span.line == end.line else end.source.newline
        fix = Fix(f"add `{closer}`", (Edit(end, gap + closer),))
    message = f"missing closing {noun} `{closer}`: this `{opener.text}` is never closed"
    return UNCLOSED(message, labels, help=f"add `{closer}` where it should end", fix=fix)


def _never_opened(closer: Token, run: list[Token]) -> Diagnostic:
    noun, opener = {"}": ("brace", "{"), ")": ("parenthesis", "("), "]": ("bracket", "[")}[closer.text]
    start = [Label(run[0].span, "in this declaration")] if closer.text == "}" else []
    message = f"this closing {noun} `{closer.text}` has no opening `{opener}`"
    return UNCLOSED(message, closer.span, start, help=f"add the missing `{opener}`, or remove the `{closer.text}`")


def _comma_in_number(before: Token, comma: Token, after: Token, separates: bool) -> Diagnostic | None:
    touching = before.span.end == comma.span.start and comma.span.end == after.span.start
    if not (touching and before.type == after.type == "NUMBER"):
        return None
    if separates and not (after.text[0] == "0" and after.text[1:2].isdigit()):
        return None
    span = before.span.to(after.span)
    decimal, grouped = f"{before.text}.{after.text}", f"{before.text}_{after.text}"
    if len(after.text) == 3 and after.text.isdigit() and before.text != "0":
        help = f"write `{grouped}` for thousands, or `{decimal}` for a decimal"
        return COMMA_IN_NUMBER(f"`{span.text}` has a thousands separator or a decimal comma", span, help=help)
    help = f"decimals take a point: `{decimal}`"
    return COMMA_IN_NUMBER(f"`{span.text}` has a decimal comma", span, help=help, fix=replacement(span, decimal))
