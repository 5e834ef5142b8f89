"""The syntax tree. Every node knows where it was written."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from distrl.dsl.source import Span

KEYWORDS = ("import", "param", "experiment", "model", "cluster", "pool", "data", "role", "pipeline", "health", "sweep")


class Name(NamedTuple):
    """Any bare word, `true`, `false` and `auto` included."""

    name: str
    span: Span


class Number(NamedTuple):
    value: int | float
    unit: str  # as written; empty when there is none
    span: Span


class Text(NamedTuple):
    value: str
    span: Span


class ListOf(NamedTuple):
    items: tuple["Expr", ...]
    span: Span


class Negate(NamedTuple):
    operand: "Expr"
    span: Span


class Binary(NamedTuple):
    operator: str  # + - * /, and in the pipeline a comparison, `and` or `or`
    left: "Expr"
    right: "Expr"
    span: Span


class Slice(NamedTuple):
    pool: Name
    start: "Expr | None"
    stop: "Expr | None"
    span: Span


class Argument(NamedTuple):
    name: Name | None
    value: "Expr"
    span: Span


class Call(NamedTuple):
    """`function(..)`, or `role.function(..)`."""

    role: Name | None
    function: Name
    arguments: tuple[Argument, ...]
    span: Span


class Field(NamedTuple):
    """`samples.length`."""

    owner: Name
    name: Name
    span: Span


Expr = Name | Number | Text | ListOf | Negate | Binary | Slice | Call | Field


class Assign(NamedTuple):
    """`NAME = EXPR`: a key in a block, or a statement in the pipeline."""

    name: Name
    value: Expr
    span: Span


class Every(NamedTuple):
    period: Expr
    body: tuple["Statement", ...]
    span: Span  # of the header


class When(NamedTuple):
    condition: Expr
    body: tuple["Statement", ...]
    span: Span  # of the header


class Evaluate(NamedTuple):
    period: Expr | None
    body: tuple["Statement", ...]
    span: Span  # of the header


Statement = Assign | Every | When | Evaluate | Expr


class Block(NamedTuple):
    """`KEYWORD [NAME] [: KIND] { .. }`, at the top level or nested."""

    keyword: Name
    name: Name | None
    kind: Name | None
    entries: tuple["Assign | Block", ...]
    span: Span

    @property
    def header(self) -> Span:
        return self.keyword.span.to((self.kind or self.name or self.keyword).span)


class Param(NamedTuple):
    name: Name
    value: Expr
    span: Span


class Import(NamedTuple):
    path: Text
    span: Span


class Pipeline(NamedTuple):
    keyword: Name
    statements: tuple[Statement, ...]
    span: Span


class Series(NamedTuple):
    """`vary KEY, .. in VALUES`, or the same with `grow`. A key's name holds its dots."""

    keyword: Name
    keys: tuple[Name, ...]
    values: Expr
    span: Span


class Sweep(NamedTuple):
    keyword: Name
    series: tuple[Series, ...]
    span: Span


class Unreadable(NamedTuple):
    """A declaration with a syntax error, and as much of its header as could be read."""

    keyword: Name
    name: Name | None
    kind: Name | None
    span: Span


Declaration = Block | Param | Import | Pipeline | Sweep | Unreadable
Node = Declaration | Statement | Series | Argument


def walk(node: Node) -> Iterator[Node]:
    """The node and all below it, in written order."""
    yield node
    for child in _children(node):
        yield from walk(child)


def _children(node: Node) -> Iterator[Node]:
    for field in node:
        for child in field if type(field) is tuple else (field,):
            if isinstance(child, tuple) and not isinstance(child, Span):
                yield child  # type: ignore[misc]


def key_names(block: Block) -> set[str]:
    return {(entry.keyword if isinstance(entry, Block) else entry.name).name for entry in block.entries}


def used_names(node: Node) -> list[Name]:
    """The words that stand for values: not keys, argument names or functions."""
    if isinstance(node, Name):
        return [node]
    children: Iterable[Node | None] = ()
    if isinstance(node, Assign | Argument | Param):
        children = (node.value,)
    elif isinstance(node, Block):
        children = node.entries
    elif isinstance(node, Call):
        children = (node.role, *node.arguments)
    elif isinstance(node, Field):
        children = (node.owner,)
    elif isinstance(node, Series):
        children = (node.values,)
    elif isinstance(node, Pipeline | Sweep):
        children = node[1]
    elif not isinstance(node, Number | Text | Unreadable):
        children = _children(node)
    return [name for child in children if child for name in used_names(child)]
