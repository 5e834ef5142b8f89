"""The headers of `every` and `when` blocks."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from typing import NamedTuple

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.graph.arguments import read
from distrl.compiler.graph.arithmetic import number_of
from distrl.compiler.graph.schedules import known_steps
from distrl.compiler.graph.values import Expression, Graph, Operand
from distrl.compiler.plan.calls import Guard
from distrl.compiler.plan.formulas import COMPARISONS, fold
from distrl.compiler.plan.guards import alternatives, first_step
from distrl.compiler.plan.wording import counted
from distrl.compiler.words import when
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.schema.forms import Whole
from distrl.dsl.source import Span
from distrl.dsl.wording import shortened

BAD_CONDITION = Check(
    "bad-condition",
    "error",
    """A `when` block compares something other than `step`, `steps` and constants.

    The order of calls is fixed before the run, so it cannot depend on values that the run computes.""",
    example="""
      pipeline {
        update = actor.train(chats, loss = cross_entropy())
    -   when chats.length > 2 { report(update = update) }
    +   when step > 2 { report(update = update) }
      }""",
    context=SUPERVISED,
)
NEVER_RUNS = Check(
    "never-runs",
    "warning",
    "No step of the experiment enters an `every` or `when` block. Steps count from 1.",
    example="""
      experiment example { steps = 10 }
    - pipeline { when step > 10 { actor.train(chats, loss = cross_entropy()) } }
    + pipeline { when step > 2 { actor.train(chats, loss = cross_entropy()) } }""",
    context=SUPERVISED,
)
_LARGEST = 10**31
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_MOST_OPTIONS = 32

_All = tuple[Guard, ...]


class _Line(NamedTuple):
    """slope * step + offset"""

    slope: Fraction
    offset: Fraction


def guards_of(
    context: Context, graph: Graph, node: syntax.Every | syntax.When, evaluate: Callable[[syntax.Expr], Operand]
) -> tuple[Guard, ...]:
    if isinstance(node, syntax.Every):
        own: _All = (Guard("every", read(context, graph, "every", "N", node.period, Whole(), evaluate(node.period))),)
    else:
        options = _Condition(context, evaluate).options(node.condition)
        if not options:
            message = f"this block never runs: `{shortened(node.condition.span.text)}` is false"
            context.report(NEVER_RUNS(message, node.span, context.spec.mark(node.condition)[1:]))
            return (Guard("<", 1),)
        if len(options) * len(alternatives(graph.guards)) > _MOST_OPTIONS:
            raise _too_many(node.span)
        own = (
            (Guard(">=", 1),)
            if () in options
            else options[0]
            if len(options) == 1
            else (Guard("any", 0, tuple(options)),)
        )
    spec, guards, steps = context.spec, (*graph.guards, *own), known_steps(context)
    if first_step(graph.guards, steps) and not first_step(guards, steps):
        first = first_step(guards)
        context.report(
            NEVER_RUNS(
                f"this block never runs: no step meets `{when(guards)}`",
                node.span,
                spec.mark(f"{spec.name}.steps", counted(steps, "step")) if first and steps else [],
                notes=[f"it would first run in step {first:,}, and the experiment ends after step {steps:,}"]
                if first
                else ["steps are whole numbers from 1"],
            )
        )
    return own


class _Condition:
    def __init__(self, context: Context, evaluate: Callable[[syntax.Expr], Operand]) -> None:
        self._context, self._evaluate = context, evaluate

    def options(self, node: syntax.Expr) -> list[_All]:
        """It holds where one of them does. A condition on constants switches its block on or off for the whole run."""
        operand = self._evaluate(node)
        if (number := number_of(operand)) is not None:
            return [()] if number else []
        if not isinstance(operand, Expression) or operand.first:
            raise self._refusal(node.span)
        result = fold(operand.formula, lambda leaf: self._line(leaf, node.span), partial(self._apply, node.span))
        if isinstance(result, _Line):
            raise self._refusal(node.span)
        return list(dict.fromkeys(result))

    def _line(self, leaf: float | str, span: Span) -> "_Line | list[_All]":
        if leaf == "steps":
            if (steps := known_steps(self._context)) is None:
                message = "`when` cannot use `steps`: with `passes`, the last step is not known before the run"
                raise Refusal(BAD_CONDITION(message, span, help="give the experiment `steps`, or write a number"))
            leaf = steps
        return _Line(Fraction(1), Fraction(0)) if leaf == "step" else _Line(Fraction(0), Fraction(str(leaf)))

    def _apply(self, span: Span, sign: str, *sides: "_Line | list[_All]") -> "_Line | list[_All]":
        if sign in ("and", "or"):
            first, second = (self._truth(side, span) for side in sides)
            options = first + second if sign == "or" else [a + b for a in first for b in second]
            if len(options) > _MOST_OPTIONS:
                raise _too_many(span)
            return options
        left, right = sides[0], sides[-1]
        if isinstance(left, list) and sign == "==" and right == _Line(Fraction(0), Fraction(0)):  # `not`
            return reduce(partial(self._apply, span, "and"), map(_negated, left), [()])  # type: ignore[arg-type, return-value]
        if not (isinstance(left, _Line) and isinstance(right, _Line)):
            raise self._refusal(span)
        (a, b), (c, d) = left, right
        if sign in COMPARISONS:
            return _compared(sign, a - c, b - d, span)
        if sign in ("+", "-"):
            return _Line(a + c, b + d) if sign == "+" else _Line(a - c, b - d)
        if sign == "*" and not (a and c):
            return _Line(a * d + b * c, b * d)
        if sign == "/" and d and not c:
            return _Line(a / d, b / d)
        if sign in ("min", "max") and not (a or c):
            return _Line(a, min(b, d) if sign == "min" else max(b, d))
        raise self._refusal(span)

    def _truth(self, side: "_Line | list[_All]", span: Span) -> list[_All]:
        if isinstance(side, list):
            return side
        if side.slope:
            raise self._refusal(span)
        return [()] if side.offset else []

    def _refusal(self, span: Span) -> Refusal:
        help = "compare `step`, or a sum or multiple of it, with a constant: `when step > 10`"
        return Refusal(BAD_CONDITION(f"`when` cannot test `{shortened(span.text)}`", span, help=help))


def _compared(sign: str, slope: Fraction, offset: Fraction, span: Span) -> list[_All]:
    """That of slope * step + offset with zero."""
    if not slope:
        return [()] if COMPARISONS[sign](offset, 0) else []
    if abs(offset) > _LARGEST * abs(slope):
        raise Refusal(BAD_CONDITION("the numbers in this comparison are too large", span))
    return [(Guard(sign if slope > 0 else _MIRRORED.get(sign, sign), float(-offset / slope)),)]  # type: ignore[arg-type]


def _negated(option: _All) -> list[_All]:
    return [(Guard(_OPPOSITE[guard.test], guard.value),) for guard in option]  # type: ignore[arg-type]


def _too_many(span: Span) -> Refusal:
    message = f"with the blocks around it, this condition has more than {_MOST_OPTIONS} alternatives"
    return Refusal(BAD_CONDITION(message, span))
