"""Builds the syntax tree while Lark parses. Each method is a rule of grammar.lark."""

import re
from typing import Any

from lark import Transformer

from distrl.dsl import syntax
from distrl.dsl.tokens import DIGITS, Token

_NUMBER = re.compile(f"({DIGITS})(.*)")
# Any other backslash stays, so that regular expressions are written as they are.
_ESCAPE = re.compile(r'\\(?:([nrt"\\])|u((?![dD][89a-fA-F])[0-9a-fA-F]{4}))')
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}


def _name(token: Token) -> syntax.Name:
    return syntax.Name(token.text, token.span)


def _text(token: Token) -> syntax.Text:
    value = _ESCAPE.sub(lambda found: _ESCAPED[found[1]] if found[1] else chr(int(found[2], 16)), token.text[1:-1])
    return syntax.Text(value, token.span)


def _arguments(items: list[Any]) -> tuple[syntax.Argument, ...]:
    return tuple(
        syntax.Argument(*item) if isinstance(item, syntax.Assign) else syntax.Argument(None, item, item.span)
        for item in items
    )


class TreeBuilder(Transformer[Token, Any]):
    def param(self, items: list[Any]) -> syntax.Param:
        keyword, name, value = items
        return syntax.Param(_name(name), value, keyword.span.to(value.span))

    def import_file(self, items: list[Any]) -> syntax.Import:
        keyword, path = items
        return syntax.Import(_text(path), keyword.span.to(path.span))

    def block(self, items: list[Any]) -> syntax.Block:
        keyword, name, kind, *entries, end = items
        span = keyword.span.to(end.span)
        return syntax.Block(_name(keyword), name and _name(name), kind and _name(kind), tuple(entries), span)

    def assign(self, items: list[Any]) -> syntax.Assign:
        name, value = items
        return syntax.Assign(_name(name), value, name.span.to(value.span))

    def statements(self, items: list[Any]) -> list[Any]:
        return items

    def pipeline(self, items: list[Any]) -> syntax.Pipeline:
        keyword, (*body, end) = items
        return syntax.Pipeline(_name(keyword), tuple(body), keyword.span.to(end.span))

    def every(self, items: list[Any]) -> syntax.Every:
        keyword, period, (*body, _) = items
        return syntax.Every(period, tuple(body), keyword.span.to(period.span))

    def when(self, items: list[Any]) -> syntax.When:
        keyword, condition, (*body, _) = items
        return syntax.When(condition, tuple(body), keyword.span.to(condition.span))

    def evaluate(self, items: list[Any]) -> syntax.Evaluate:
        keyword, _, period, (*body, _) = items
        return syntax.Evaluate(period, tuple(body), keyword.span.to((period or keyword).span))

    def sweep(self, items: list[Any]) -> syntax.Sweep:
        keyword, *series, end = items
        return syntax.Sweep(_name(keyword), tuple(series), keyword.span.to(end.span))

    def series(self, items: list[Any]) -> syntax.Series:
        keyword, *keys, values = items
        return syntax.Series(_name(keyword), tuple(keys), values, keyword.span.to(values.span))

    def key(self, items: list[Token]) -> syntax.Name:
        return syntax.Name(".".join(part.text for part in items), items[0].span.to(items[-1].span))

    def binary(self, items: list[Any]) -> syntax.Binary:
        left, operator, right = items
        return syntax.Binary(operator.text, left, right, left.span.to(right.span))

    def negate(self, items: list[Any]) -> syntax.Negate:
        sign, operand = items
        return syntax.Negate(operand, sign.span.to(operand.span))

    def invert(self, items: list[Any]) -> syntax.Binary:
        keyword, operand = items
        return syntax.Binary("==", operand, syntax.Number(0, "", keyword.span), keyword.span.to(operand.span))

    def field(self, items: list[Token]) -> syntax.Field:
        owner, name = items
        return syntax.Field(_name(owner), _name(name), owner.span.to(name.span))

    def name(self, items: list[Token]) -> syntax.Name:
        return _name(items[0])

    def number(self, items: list[Token]) -> syntax.Number:
        [(digits, unit)] = _NUMBER.findall(items[0].text)
        digits = digits.replace("_", "")
        # Python refuses to read a very long int. As a float, it gets our own message.
        return syntax.Number(
            int(digits) if digits.isdigit() and len(digits) < 40 else float(digits), unit, items[0].span
        )

    def text(self, items: list[Token]) -> syntax.Text:
        return _text(items[0])

    def group(self, items: list[Any]) -> Any:
        opener, inner, closer = items
        return inner._replace(span=opener.span.to(closer.span))

    def list_of(self, items: list[Any]) -> syntax.ListOf:
        opener, *values, closer = items
        return syntax.ListOf(tuple(values), opener.span.to(closer.span))

    def slice(self, items: list[Any]) -> syntax.Slice:
        pool, _, start, stop, closer = items
        return syntax.Slice(_name(pool), start, stop, pool.span.to(closer.span))

    def function(self, items: list[Any]) -> syntax.Call:
        function, _, *arguments, closer = items
        return syntax.Call(None, _name(function), _arguments(arguments), function.span.to(closer.span))

    def method(self, items: list[Any]) -> syntax.Call:
        role, function, _, *arguments, closer = items
        return syntax.Call(_name(role), _name(function), _arguments(arguments), role.span.to(closer.span))
