"""Arithmetic in a plan: on the step, which gives a schedule, and on the results of calls."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
# These apply to numbers and to tensors alike.
OPERATIONS = COMPARISONS | {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "and": lambda left, right: (left != 0) & (right != 0),
    "or": lambda left, right: (left != 0) | (right != 0),
}
_FUNCTIONS: dict[str, Callable[..., float]] = {"min": min, "max": max, "pow": math.pow, "abs": abs}
_FUNCTIONS |= {"exp": math.exp, "log": math.log, "cos": math.cos}
ELEMENTWISE = ("abs", "exp", "log", "cos")
_OPERANDS = dict.fromkeys(("spread", "sum", "mean", *ELEMENTWISE), 1) | {"ramp": 5}  # any other takes two
_FRACTIONAL = ("/", "ramp", "pow", "exp", "log", "cos")

Operator = Literal[
    "+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!=", "and", "or",
    "min", "max", "pow", "abs", "exp", "log", "cos", "ramp",
    "spread",  # gives a row's number to each of its tokens
    "sum", "mean", "quantile",
]  # fmt: skip


@dataclass(frozen=True)
class Input:
    """The result of an earlier call."""

    call: str
    is_reward: bool = False  # and so may leave a row unscored
    by_token: bool = False  # it has nothing for the row as a whole


Leaf = float | Literal["step", "steps"] | Input
Formula = tuple[Leaf | Operator, ...]  # in postfix order: `2 * step` is (2.0, "step", "*")
_T = TypeVar("_T")


def fold(formula: Formula, leaf: Callable[[Any], _T], apply: Callable[..., _T]) -> _T:
    stack: list[_T] = []
    for item in formula:
        if isinstance(item, str) and item not in ("step", "steps"):
            count = _OPERANDS.get(item, 2)
            stack[-count:] = [apply(item, *stack[-count:])]
        else:
            stack.append(leaf(item))
    (result,) = stack
    return result


def inputs_in(formula: Formula) -> list[str]:
    return list(dict.fromkeys(item.call for item in formula if isinstance(item, Input)))


def with_step(formula: Formula, step: int, steps: int) -> Formula:
    return tuple(float(step) if it == "step" else float(steps) if it == "steps" else it for it in formula)


def on_numbers(sign: str, *numbers: float) -> float:
    """What has no value, such as a division by zero, gives NaN."""
    if any(map(math.isnan, numbers)):
        return math.nan
    if sign == "ramp":
        first, last, start, end, step = numbers
        if step <= start or step >= end:
            return first if step <= start else last
        return first + (last - first) * (step - start) / (end - start)
    try:
        return float((_FUNCTIONS.get(sign) or OPERATIONS[sign])(*numbers))
    except (ArithmeticError, ValueError):
        return math.nan


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A number that changes with the step, and the range that it must stay in."""

    formula: Formula
    text: str = field(default="", compare=False)  # as the spec writes it
    least: float | None = None
    above: float | None = None
    most: float | None = None

    def at(self, step: int, steps: int) -> float:
        number = fold(with_step(self.formula, step, steps), float, on_numbers)
        # `step` and `2 * step` reach the user's Python as whole numbers.
        is_whole = all(it.is_integer() if isinstance(it, float) else it not in _FRACTIONAL for it in self.formula)
        return int(number) if is_whole and math.isfinite(number) else number

    def fault(self, among: Iterable[int], steps: int) -> str | None:
        for step in among:
            if not math.isfinite(number := self.at(step, steps)):
                return f"`{self.text}` is not a finite number in step {step:,}"
            for words, sign, bound in (
                ("at least", ">=", self.least),
                ("above", ">", self.above),
                ("at most", "<=", self.most),
            ):
                if bound is not None and not COMPARISONS[sign](number, bound):
                    return f"`{self.text}` is {number:.6g} in step {step:,}, and must be {words} {bound:g}"
        return None
