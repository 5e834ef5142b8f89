"""Works out `$((..))` and `((..))`."""

import operator
import re
from collections.abc import Callable

from tree_sitter import Node

from distrl.compiler.importers.verl.marks import cause_of_doubt, unknown
from distrl.compiler.importers.verl.shell.syntax import parts, source
from distrl.compiler.plan.formulas import COMPARISONS

_OPERATORS: dict[str, Callable[[int, int], int]] = COMPARISONS | {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: int(left / right),
    "%": lambda left, right: left - right * int(left / right),
    "**": lambda left, right: int(float(left) ** right),
    "<<": lambda left, right: int(left * 2.0**right),
    ">>": operator.rshift,
    "&&": lambda left, right: bool(left and right),
    "||": lambda left, right: bool(left or right),
}
_NAME = re.compile(r"[A-Za-z_]\w*")


class Arithmetic:
    def __init__(self, expand: Callable[[Node], str], read: Callable[[str], str], write: Callable[[str, str], None]):
        self._expand, self._read, self._write = expand, read, write

    def text(self, nodes: list[Node], written: str) -> str:
        try:
            return [str(self._number(node)) for node in nodes][-1]
        except _Doubt as doubt:
            result = unknown(str(doubt))
        except (ValueError, LookupError, ArithmeticError):
            result = unknown(written)
        for name in re.findall(r"(\w+)\s*(?:[-+*/%]?=(?!=)|\+\+|--)", written):
            self._write(name, result)
        return result

    def _number(self, node: Node) -> int:
        sign = "".join(source(child) for child in node.children if not child.is_named)
        match node.type, parts(node):
            case "parenthesized_expression", [inner]:
                return self._number(inner)
            case "ternary_expression", [condition, yes, no]:
                return self._number(yes if self._number(condition) else no)
            case "unary_expression" | "postfix_expression", [name] if sign in ("++", "--"):
                before = self._number(name)
                after = self._assigned(name, _OPERATORS[sign[0]](before, 1))
                return before if node.type == "postfix_expression" else after
            case "unary_expression", [inner]:
                value = self._number(inner)
                return {"-": -value, "+": value, "!": int(not value)}[sign]
            case "binary_expression" | "variable_assignment", [left, right]:
                if sign == "=":
                    return self._assigned(left, self._number(right))
                value = int(_OPERATORS[sign if sign in _OPERATORS else sign[:-1]](*map(self._number, (left, right))))
                if abs(value) >= 2**63:
                    raise OverflowError
                return value if sign in _OPERATORS else self._assigned(left, value)
        text = self._expand(node).strip()
        text = self._read(text).strip() if _NAME.fullmatch(text) else text
        if cause := cause_of_doubt(text):
            raise _Doubt(cause)
        return int(text, 8 if text.startswith("0") else 10)

    def _assigned(self, name: Node, value: int) -> int:
        if not _NAME.fullmatch(source(name)):
            raise ValueError
        self._write(source(name), str(value))
        return value


class _Doubt(Exception):
    pass
