"""The headers of `every` and `when` blocks."""

from collections.abc import Callable
from fractions import Fraction

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.graph.arguments import read
from distrl.compiler.graph.values import Constant, Graph, Operand
from distrl.compiler.plan.calls import Guard
from distrl.compiler.plan.guards import first_step
from distrl.compiler.words import counted, when
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.schema.forms import Real, Whole
from distrl.dsl.wording import shortened

BAD_CONDITION = Check(
    "bad-condition",
    "error",
    """A `when` block compares something other than `step` and constants.

    The order of calls is fixed before the run, so it cannot depend on values that the run computes.""",
    example="""
      pipeline {
        update = actor.train(chats, loss = cross_entropy())
    -   when update > 2 { report(update = update) }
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


def guard_of(
    context: Context,
    graph: Graph,
    node: syntax.Every | syntax.When,
    evaluate: Callable[[syntax.Expr], Operand],
    step_is_hidden: bool,
) -> Guard:
    if isinstance(node, syntax.Every):
        guard = Guard("every", read(context, graph, "every", "N", node.period, Whole(), evaluate(node.period)))
    else:
        hidden = step_is_hidden or "step" in context.spec.evaluator.params
        slope, offset = _difference(context, graph, node, evaluate, hidden)
        if not slope:
            return _fixed_guard(context, node, offset)
        test = node.operator if slope > 0 else _MIRRORED.get(node.operator, node.operator)
        guard = Guard(test, float(-offset / slope))  # type: ignore[arg-type]
    spec, guards = context.spec, (*graph.guards, guard)
    steps = spec.experiment.steps if spec.experiment else None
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
    return guard


def _fixed_guard(context: Context, node: syntax.When, difference: Fraction) -> Guard:
    """A comparison of constants switches its block on or off for the whole run."""
    if Guard(node.operator, float(-difference)).holds(0):  # type: ignore[arg-type]
        return Guard(">=", 1)
    message = f"this block never runs: `{shortened(node.left.span.to(node.right.span).text)}` is false"
    context.report(NEVER_RUNS(message, node.span, *(context.spec.mark(side)[1:] for side in (node.left, node.right))))
    return Guard("<", 1)


def _difference(
    context: Context, graph: Graph, node: syntax.When, evaluate: Callable[[syntax.Expr], Operand], hidden: bool
) -> tuple[Fraction, Fraction]:
    """The left side less the right, as slope * step + offset. A parameter or value named `step` hides the built-in."""

    def line(side: syntax.Expr) -> tuple[Fraction, Fraction]:
        if hidden or all(name.name != "step" for name in syntax.used_names(side)):
            operand = evaluate(side)
            if isinstance(operand, Constant):
                return Fraction(0), Fraction(str(read(context, graph, "when", "each side", side, Real(), operand)))
        elif isinstance(side, syntax.Name):
            return Fraction(1), Fraction(0)
        elif isinstance(side, syntax.Negate):
            slope, offset = line(side.operand)
            return -slope, -offset
        elif isinstance(side, syntax.Binary):
            (a, b), (c, d) = line(side.left), line(side.right)
            if side.operator in "+-":
                return (a + c, b + d) if side.operator == "+" else (a - c, b - d)
            if side.operator == "*" and not (a and c):
                return a * d + b * c, b * d
            if side.operator == "/" and d and not c:
                return a / d, b / d
        message = f"`when` cannot compare `{shortened(side.span.text)}`"
        help = "compare `step`, or a sum or multiple of it, with a constant: `when step > 10`"
        raise Refusal(BAD_CONDITION(message, side.span, help=help))

    (a, b), (c, d) = line(node.left), line(node.right)
    if abs(b - d) > _LARGEST * (abs(a - c) or 1):
        raise Refusal(BAD_CONDITION("the numbers in this comparison are too large", node.span))
    return a - c, b - d
