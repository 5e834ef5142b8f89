"""Parses a file with Lark, one declaration at a time, and goes on after errors."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from lark import Lark, UnexpectedToken
from lark.lexer import Lexer

from distrl.dsl import limits, syntax
from distrl.dsl.checks import BAD_DECLARATION, OVER_LIMIT
from distrl.dsl.diagnostic import Diagnostic, Edit, Fix, Refusal, replacement
from distrl.dsl.outline import Piece, piece, pieces
from distrl.dsl.source import Source, Span
from distrl.dsl.syntax_errors import stray, unexpected
from distrl.dsl.tokens import VALUE_ENDS, Token, tokenize
from distrl.dsl.tree_builder import TreeBuilder
from distrl.dsl.wording import closest, listing, shortened

_MOST_REREAD = 50_000  # tokens of one declaration, in the search for further errors


class Parsed(NamedTuple):
    source: Source
    declarations: tuple[syntax.Declaration, ...]
    diagnostics: tuple[Diagnostic, ...]


class _FedByHand(Lexer):
    def __init__(self, _: object) -> None:
        """Lark needs a lexer, but tokens are fed one by one, so that an error knows its place in the list."""

    def lex(self, *_: object) -> Any:
        return iter(())


class _Stuck(Exception):
    def __init__(self, index: int, expected: set[str]) -> None:
        self.index = index
        self.expected = expected


@cache
def _lark() -> Lark:
    folder = Path(__file__).parent
    grammar = (folder / "grammar.lark").read_text(encoding="utf-8")
    # The tables take longer to build than a spec to check, so they are kept with the bytecode, where that is writable.
    tables = str(folder / "__pycache__" / "grammar.tables")
    starts = ["declaration", "expression"]
    return Lark(grammar, parser="lalr", lexer=_FedByHand, start=starts, transformer=TreeBuilder(), cache=tables)


def _run(tokens: list[Token], start: str) -> Any:
    def fed(count: int) -> Any:
        parser = _lark().parse_interactive(start=start)
        for token in tokens[:count]:
            parser.feed_token(token)  # type: ignore[arg-type]
        return parser

    try:
        return fed(len(tokens)).feed_eof()
    except UnexpectedToken as error:
        index = next((at for at, token in enumerate(tokens) if token is error.token), len(tokens))
        raise _Stuck(index, _acceptable(fed(index).parser_state)) from None


def _acceptable(state: Any) -> set[str]:
    """The tokens that could come next. An LALR state alone lists more, since it merges contexts."""
    actions = state.parse_conf.states
    accepted = set()
    for kind in actions[state.position]:
        stack = list(state.state_stack)
        while kind.isupper() and (action := actions[stack[-1]].get(kind)):
            if isinstance(action[1], int):
                accepted.add(kind)
                break
            del stack[len(stack) - len(action[1].expansion) :]
            stack.append(actions[stack[-1]][action[1].origin.name][1])
            if kind == "$END" and stack[-1] == state.parse_conf.end_state:
                accepted.add(kind)
                break
    return accepted


@lru_cache(maxsize=64)
def parse(name: str, text: str, path: Path | None) -> Parsed:
    source = Source(name, text, path)
    if len(text) > limits.FILE_CHARACTERS:
        start = Span(Source(name, "", path), 0, 0)
        problem = OVER_LIMIT(f"the file has more than {limits.FILE_CHARACTERS:,} characters", start)
        return Parsed(start.source, (syntax.Unreadable(syntax.Name("", start), None, None, start),), (problem,))
    declarations: list[syntax.Declaration] = []
    diagnostics: list[Diagnostic] = []
    for found in pieces(tokenize(source)):
        if len(diagnostics) >= limits.SYNTAX_ERRORS:
            rest = found.tokens[0].span
            declarations.append(syntax.Unreadable(syntax.Name("", rest), None, None, rest))
            break
        declarations.append(_declaration(found, diagnostics))
    return Parsed(source, tuple(declarations), tuple(diagnostics[: limits.SYNTAX_ERRORS]))


def parse_expression(source: Source, start: int) -> syntax.Expr:
    """The expression that fills the source from `start` on. Raises `Refusal`."""
    tokens = tokenize(source, start)
    found = piece(tokens or [Token("_NL", "", Span(source, start, start))])
    if problems := [stray(token) for token in tokens if token.type == "STRAY"] + found.problems:
        raise Refusal(problems[0])
    try:
        expression: syntax.Expr = _run(found.tokens, "expression")
    except _Stuck as stuck:
        raise Refusal(unexpected(found.tokens, stuck.index, stuck.expected)) from None
    return expression


def _declaration(found: Piece, diagnostics: list[Diagnostic]) -> syntax.Declaration:
    tokens = list(found.tokens)
    strays = list(map(stray, [token for token in tokens if token.type == "STRAY"][: limits.SYNTAX_ERRORS]))
    # A lost quote can swallow a bracket, and is then the only cause.
    swallowed = not found.balanced and any(problem.code == "unclosed" for problem in strays)
    problems = strays if swallowed else strays + found.problems
    first = tokens[0]
    if first.text not in syntax.KEYWORDS:
        meant = closest(first.text, syntax.KEYWORDS) if [t.type for t in tokens[1:2]] != ["_EQUAL"] else None
        if meant is None:
            diagnostics += strays[:1] if first.type == "STRAY" else [_not_a_declaration(tokens)]
            return syntax.Unreadable(syntax.Name("", first.span), None, None, first.span.to(tokens[-1].span))
        message = f"`{first.text}` starts no declaration"
        fix = replacement(first.span, meant)
        diagnostics.append(BAD_DECLARATION(message, first.span, help=f"did you mean `{meant}`?", fix=fix))
        tokens[0] = first._replace(text=meant)
    tree = _parse_lines(with_keywords(tokens), problems) if found.balanced else None
    diagnostics += sorted(problems, key=lambda problem: problem.span.start)
    return _unreadable(tokens) if tree is None or problems else tree


def _parse_lines(tokens: list[Token], problems: list[Diagnostic]) -> syntax.Declaration | None:
    """Takes each faulty line out and tries again, to find the faults in the others."""
    for _ in range(min(limits.SYNTAX_ERRORS, 1 + _MOST_REREAD // len(tokens))):
        try:
            tree: syntax.Declaration = _run(tokens, "declaration")
        except _Stuck as stuck:
            start, stop = _line_around(tokens, stuck.index)
            line = tokens[start:stop] or tokens[stuck.index : stuck.index + 1] or tokens[-1:]
            if not any(line[0].span.start <= problem.span.start <= line[-1].span.end for problem in problems):
                problems.append(unexpected(tokens, stuck.index, stuck.expected))
            if start == 0 or start == stop:
                break
            tokens = tokens[:start] + tokens[stop + (stop < len(tokens) and tokens[stop].type == "_NL") :]
        else:
            return tree
    return None


def _line_around(tokens: list[Token], index: int) -> tuple[int, int]:
    """The tokens from the line end or `{` before `index` to the next line end or `}`, over whole nested blocks."""
    start, depth = min(index, len(tokens)), 0
    while start > 0 and (depth or tokens[start - 1].type not in ("_NL", "_LBRACE")):
        start -= 1
        depth += {"RBRACE": 1, "_LBRACE": -1}.get(tokens[start].type, 0)
    stop, depth = min(index, len(tokens)), 0
    while stop < len(tokens) and (depth or tokens[stop].type not in ("_NL", "RBRACE")):
        depth += {"_LBRACE": 1, "RBRACE": -1}.get(tokens[stop].type, 0)
        stop += 1
    return start, stop


def with_keywords(tokens: list[Token]) -> list[Token]:
    """Marks the words that are keywords where they stand."""
    keyword = tokens[0].text
    if keyword not in ("param", "import", "pipeline", "sweep"):
        return tokens
    marked = [tokens[0]._replace(type=keyword.upper())]
    guard: int | None = None  # an `every` or `when` is a keyword only if a block follows it
    for index, token in enumerate(tokens[1:], 1):
        starts_entry = marked[-1].type in ("_NL", "_LBRACE", "_COMMA")
        following = tokens[index + 1].type if index + 1 < len(tokens) else ""
        kind = token.type
        opens = following == "_LBRACE" or (following == "NAME" and tokens[index + 1].text == "every")
        if keyword == "pipeline" and starts_entry and token.text == "evaluate" and opens:
            kind = "EVALUATE"
        elif marked[-1].type == "EVALUATE" and token.text == "every":
            kind = "EVERY"
        elif keyword == "pipeline" and starts_entry and token.text in ("every", "when") and following != "_EQUAL":
            guard = index
            kind = token.text.upper() if following in ("NAME", "NUMBER") else kind
        elif token.type in ("_LBRACE", "_NL", "RBRACE"):
            if guard and token.type == "_LBRACE":
                marked[guard] = marked[guard]._replace(type=marked[guard].text.upper())
            guard = None
        elif keyword == "sweep" and token.text == "in" and marked[-1].type == "NAME":
            kind = "_IN"
        elif keyword == "sweep" and starts_entry and token.text in ("vary", "grow") and following == "NAME":
            kind = "SERIES"
        elif keyword == "pipeline":
            kind = _operator(marked[-2:], token, tokens[index + 1 : index + 3])
        marked.append(token._replace(type=kind))
    return marked


def _operator(before: list[Token], token: Token, after: list[Token]) -> str:
    """The type of a token in the pipeline, which has operators that keys lack."""
    previous, following = [each.type for each in before], [each.type for each in after]
    if token.type == "COMPARISON":
        is_meant_to_assign = token.text == "==" and previous in (["_NL", "NAME"], ["_LBRACE", "NAME"])
        return token.type if is_meant_to_assign else "COMPARES"
    if token.type == "_DOT" and following[:1] == ["NAME"] and following[1:] != ["LPAR"]:
        return "_FIELD"
    if previous[-1] in VALUE_ENDS:
        return token.text.upper() if token.text in ("and", "or") else token.type
    has_operand = following[:1] in (["NAME"], ["NUMBER"], ["LPAR"]) and after[0].text not in ("and", "or")
    return "NOT" if token.text == "not" and has_operand and previous[-1] not in ("_DOT", "_FIELD") else token.type


def _not_a_declaration(tokens: list[Token]) -> Diagnostic:
    first = tokens[0]
    if [token.type for token in tokens[:2]] == ["NAME", "_EQUAL"]:
        fix = Fix("add `param`", (Edit(first.span._replace(end=first.span.start), "param "),))
        help = f"move it into its block, or declare a parameter: `param {first.text} = ...`"
        return BAD_DECLARATION(f"`{first.text}` is set outside any block", first.span, help=help, fix=fix)
    help = f"a declaration starts with {listing(syntax.KEYWORDS, 'or')}"
    return BAD_DECLARATION(f"`{shortened(first.text)}` starts no declaration", first.span, help=help)


def _unreadable(tokens: list[Token]) -> syntax.Unreadable:
    def word(index: int, before: tuple[str, ...]) -> syntax.Name | None:
        if (
            index < len(tokens)
            and tokens[index].type == "NAME"
            and all(t.type in before for t in tokens[index + 1 :][:1])
        ):
            return syntax.Name(tokens[index].text, tokens[index].span)
        return None

    name = word(1, ("_COLON", "_LBRACE", "_EQUAL", "_NL"))
    kind = word(3, ("_LBRACE", "_NL")) if name and tokens[2:3] and tokens[2].type == "_COLON" else None
    return syntax.Unreadable(
        syntax.Name(tokens[0].text, tokens[0].span), name, kind, tokens[0].span.to(tokens[-1].span)
    )
