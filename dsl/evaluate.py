"""Evaluates constant expressions: arithmetic, units and parameters."""

import math
import operator

from distrl.dsl import limits, syntax
from distrl.dsl.checks import (
    BAD_ARITHMETIC,
    CIRCULAR_PARAMETER,
    NOT_CONSTANT,
    OVER_LIMIT,
    UNKNOWN_NAME,
    UNKNOWN_UNIT,
    WRONG_VALUE,
)
from distrl.dsl.diagnostic import Diagnostic, Label, Refusal, replacement
from distrl.dsl.source import Span
from distrl.dsl.values import UNITS, Devices, PoolSlice, Quantity, Value, Word, quoted, written
from distrl.dsl.wording import closest, listing, shortened

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_SCHEDULES = "only arguments in the pipeline change with the step; an optimizer has `warmup` and `schedule`"
_MULTIPLIERS = {"k": 1000, "K": 1000, "M": 1000**2}


class Evaluator:
    """A parameter's own errors go into `diagnostics` once; whatever uses it is then refused in silence."""

    def __init__(self, params: dict[str, syntax.Assign | None], diagnostics: list[Diagnostic]) -> None:
        self.params = params  # None where the definition could not be read
        self.declared: set[str] = set()
        self.names_known = True
        self._diagnostics = diagnostics
        self._values: dict[str, Value | None] = {}
        self._open: list[str] = []
        self._depth = 0

    def evaluate(self, node: syntax.Expr) -> Value:
        self._depth += 1
        try:
            if self._depth > 2 * limits.OPERATORS:
                message = f"this value goes through more than {2 * limits.OPERATORS} operators and parameters"
                raise Refusal(OVER_LIMIT(message, node.span))
            return self._evaluate(node)
        finally:
            self._depth -= 1

    def parameter(self, name: str) -> Value:
        if name not in self._values:
            self._values[name] = self._define(name)
        if (value := self._values[name]) is None:
            raise Refusal
        return value

    def definition(self, node: syntax.Expr) -> syntax.Expr:
        """What is written behind a parameter's name. The expression must have been evaluated without error."""
        while isinstance(node, syntax.Name) and (found := self.params.get(node.name)):
            node = found.value
        return node

    def contributions(self, node: syntax.Expr) -> list[Label]:
        """A label on each parameter that the expression depends on."""
        labels: dict[str, Label] = {}
        pending = [node]
        while pending:
            for name in syntax.used_names(pending.pop()):
                definition, value = self.params.get(name.name), self._values.get(name.name)
                if definition and value is not None and name.name not in labels:
                    labels[name.name] = Label(definition.span, f"`{name.name}` is {shortened(written(value))}")
                    pending.append(definition.value)
        return list(labels.values())

    def _define(self, name: str) -> Value | None:
        definition = self.params[name]
        if definition is None:
            return None
        if name in self._open:
            circle = [*self._open[self._open.index(name) :], name]
            places = [found.span for member in circle if (found := self.params[member])]
            note = shortened(" needs ".join(circle), 200)
            raise Refusal(CIRCULAR_PARAMETER(f"parameter `{name}` depends on itself", *places, notes=[note]))
        if len(self._open) >= limits.NESTING:
            message = f"parameters are defined through one another more than {limits.NESTING} deep"
            raise Refusal(OVER_LIMIT(message, definition.span))
        self._open.append(name)
        try:
            return self.evaluate(definition.value)
        except Refusal as refusal:
            if refusal.diagnostic:
                self._diagnostics.append(refusal.diagnostic)
            return None
        finally:
            self._open.pop()

    def _evaluate(self, node: syntax.Expr) -> Value:
        match node:
            case syntax.Number():
                return _number(node)
            case syntax.Text():
                return quoted(node.value, node.span.source.folder)
            case syntax.Name(name) if name in self.params:
                return self.parameter(name)
            case syntax.Name("True" | "False" | "TRUE" | "FALSE" as name) if name not in self.declared:
                message, fix = f"`{name}` is written in lower case here", replacement(node.span, name.lower())
                raise Refusal(WRONG_VALUE(message, node.span, help=f"write `{name.lower()}`", fix=fix))
            case syntax.Name(name):
                builtin = name in ("true", "false") and name not in self.declared
                return name == "true" if builtin else Word(name, node.span)
            case syntax.ListOf():
                return self._list(node)
            case syntax.Negate():
                return self._arithmetic("*", -1, self.evaluate(node.operand), node)
            case syntax.Binary() if node.operator in _OPERATIONS:
                return self._arithmetic(node.operator, self.evaluate(node.left), self.evaluate(node.right), node)
            case syntax.Slice():
                return self._slice(node)
        what = "a call" if isinstance(node, syntax.Call) else "computed"
        raise Refusal(
            NOT_CONSTANT(
                f"`{shortened(node.span.text)}` is {what}, and a constant is needed here",
                node.span,
                notes=["constants are made of numbers, text, lists, parameters and `+ - * /`"],
                help=_SCHEDULES if node.span.text.startswith("ramp(") else None,
            )
        )

    def _list(self, node: syntax.ListOf) -> Value:
        items = [self.evaluate(item) for item in node.items]
        # Parameters share their lists, so a few lines can describe more items than memory holds.
        level, count = items, len(items)
        for _ in range(limits.NESTING):
            lists = [item for item in level if isinstance(item, list)]
            count += sum(map(len, lists))
            if not lists or count > limits.LIST_ITEMS:
                break
            level = [item for inner in lists for item in inner]
        if lists or count > limits.LIST_ITEMS:
            message = f"a list holds at most {limits.LIST_ITEMS:,} items, at most {limits.NESTING} deep"
            raise Refusal(OVER_LIMIT(message, node.span))
        return items

    def _slice(self, node: syntax.Slice) -> Value:
        pool = self.evaluate(node.pool)
        if not isinstance(pool, Word):
            raise Refusal(BAD_ARITHMETIC(f"only a whole pool can be sliced, not {_shown(pool)}", node.span))
        ends: list[int | None] = []
        for end in (node.start, node.stop):
            value = None if end is None else self.evaluate(end)
            if end is None:
                ends.append(None)
            elif isinstance(value, int | float) and not isinstance(value, bool) and value == int(value) and value >= 0:
                ends.append(int(value))
            else:
                self.refuse_unknown(value)
                message = f"a slice's ends are whole numbers from 0, not {_shown(value)}"
                raise Refusal(BAD_ARITHMETIC(message, end.span, self.contributions(end)))
        return Devices((PoolSlice(pool.name, ends[0], ends[1], node.span),))

    def _arithmetic(self, sign: str, left: Value, right: Value, node: syntax.Expr) -> Value:
        if sign == "+" and isinstance(left, Word | Devices) and isinstance(right, Word | Devices):
            slices = (*_slices(left), *_slices(right))
            if len(slices) > limits.OPERATORS:
                raise Refusal(OVER_LIMIT(f"a sum has at most {limits.OPERATORS} pools and slices", node.span))
            return Devices(slices)
        self.refuse_unknown(left, right)
        (a, a_unit), (b, b_unit) = (side if isinstance(side, Quantity) else (side, None) for side in (left, right))
        units_agree = {"*": not (a_unit and b_unit), "/": b_unit in (None, a_unit)}.get(sign, a_unit == b_unit)
        if not (isinstance(a, int | float) and isinstance(b, int | float) and units_agree) or bool in map(type, (a, b)):
            negated = isinstance(node, syntax.Negate)
            operands = _shown(right) if negated else f"{_shown(left)} and {_shown(right)}"
            message = f"`{'-' if negated else sign}` does not apply to {operands}"
            raise Refusal(BAD_ARITHMETIC(message, node.span, self.contributions(node)))
        if sign == "/" and b == 0:
            raise Refusal(BAD_ARITHMETIC("this divides by zero", node.span, self.contributions(node)))
        exact = sign == "/" and isinstance(a, int) and isinstance(b, int) and a % b == 0
        amount = _bounded(a // b if exact else _OPERATIONS[sign](a, b), node.span)
        # `7% * 100` is a whole number, though not in binary.
        if abs(amount) < 2**40 and math.isclose(amount, round(amount), rel_tol=1e-14):
            amount = round(amount)
        unit = None if sign == "/" and b_unit else a_unit or b_unit
        return Quantity(amount, unit) if unit else amount

    def refuse_unknown(self, *values: Value | None) -> None:
        for word in values:
            if isinstance(word, Word) and word.name not in self.declared and word.name not in ("auto", "all"):
                if not self.names_known:
                    raise Refusal
                if word.name == "step":
                    raise Refusal(UNKNOWN_NAME("there is no parameter `step`", word.span, help=_SCHEDULES))
                meant = closest(word.name, self.params)
                raise Refusal(
                    UNKNOWN_NAME(
                        f"there is no parameter `{word.name}`",
                        word.span,
                        notes=[] if meant else ["keys are not in scope: only a parameter can stand for a number"],
                        help=f"did you mean `{meant}`?" if meant else f"declare it: `param {word.name} = ...`",
                        fix=replacement(word.span, meant) if meant else None,
                    )
                )


def _shown(value: Value | None) -> str:
    return f"`{shortened(written(value))}`"


def _slices(value: Word | Devices) -> tuple[PoolSlice, ...]:
    return value.slices if isinstance(value, Devices) else (PoolSlice(value.name, None, None, value.span),)


def _bounded(amount: int | float, span: Span) -> int | float:
    if abs(amount) > (limits.NUMBER if isinstance(amount, int) else 1e30) or not math.isfinite(amount):
        raise Refusal(OVER_LIMIT(f"`{shortened(span.text)}` is too large a number", span))
    return amount


def _number(node: syntax.Number) -> Value:
    value = _bounded(node.value, node.span)
    if not node.unit:
        return value
    if node.unit == "%":
        return value / 100
    for dimension, units in UNITS.items():
        if node.unit in units:
            return Quantity(value * units[node.unit], dimension)
    known = [unit for units in UNITS.values() for unit in units]
    digits = node.span.text.removesuffix(node.unit)
    if node.unit in _MULTIPLIERS:
        help = f"write the number out, such as `{value * _MULTIPLIERS[node.unit]:_.0f}`, or give a whole unit"
    elif meant := closest(node.unit, known):
        help = f"did you mean `{digits}{meant}`?"
    else:
        help = f"the units are {listing([*known, '%'], most=40)}"
    raise Refusal(UNKNOWN_UNIT(f"`{shortened(node.unit)}` is not a unit", node.span, help=help))
