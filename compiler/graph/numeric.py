"""The pipeline's functions of numbers and values, such as `ramp`, `max` and `mean`."""

from distrl.compiler.graph import arithmetic
from distrl.compiler.graph.arguments import BAD_ARGUMENT, WRONG_TYPE, Arguments
from distrl.compiler.graph.arithmetic import bounded, constant, expression_of, number_of
from distrl.compiler.graph.values import Expression, Operand
from distrl.compiler.plan.formulas import ELEMENTWISE, Formula, on_numbers
from distrl.dsl.diagnostic import Refusal
from distrl.dsl.wording import shortened


def lower_numeric(arguments: Arguments) -> Operand:
    name, span = arguments.builtin.name, arguments.node.span
    if name == "ramp":
        return _ramp(arguments)
    if name in ("min", "max", "pow"):
        sides = ((arguments[side], arguments.span(side)) for side in "ab")
        return arithmetic.apply(arguments.context, arguments.graph, name, *sides, span)  # type: ignore[arg-type, call-arg]
    if name in ELEMENTWISE:
        return _elementwise(arguments)
    value, written = expression_of(arguments["value"]), shortened(arguments.span("value").text)
    assert value is not None
    if name == "quantile":
        whole = (*value.formula, "sum") if value.grain == "both" else value.formula
        return Expression((*whole, *_formula(arguments, "q"), "quantile"), "row_values", "row", value.first)
    if value.grain == "row" or (name == "mean" and value.grain == "both"):
        message = f"`{name}` is over each row's tokens, and `{written}` has a number for the whole row"
        help = "`report` logs the mean over rows, and `custom_step` sees the whole batch"
        raise Refusal(WRONG_TYPE(message, arguments.span("value"), help=help))
    type = "rewards" if value.type == "rewards" else "row_values"
    return value._replace(formula=(*value.formula, name), type=type, grain="row")  # type: ignore[arg-type]


def _elementwise(arguments: Arguments) -> Operand:
    name, span, value = arguments.builtin.name, arguments.node.span, expression_of(arguments["value"])
    if (number := number_of(arguments["value"])) is not None:
        return constant(on_numbers(name, number), span)
    if value is None or value.grain == "both":
        message = f"`{name}` takes a number, or one for each row or each token"
        raise Refusal(
            WRONG_TYPE(message, arguments.span("value"), help=value and "take each row's total with `sum(..)`")
        )
    type = "token_values" if value.grain == "token" and value.type != "advantages" else value.type
    return value._replace(formula=bounded((*value.formula, name), span), type=type)  # type: ignore[arg-type]


def _ramp(arguments: Arguments) -> Expression:
    start, end = arguments["start"], arguments["end"]
    if end is not None and end <= start and arguments.schedules.keys().isdisjoint(("start", "end")):
        message = f"a ramp ends after it starts, and this one goes from step {start:g} to step {end:g}"
        raise Refusal(BAD_ARGUMENT(message, arguments.mark("end"), arguments.mark("start")))
    ends = (item for name in ("a", "b", "start") for item in _formula(arguments, name))
    last: Formula = ("steps",) if end is None else _formula(arguments, "end")
    return Expression(bounded((*ends, *last, "step", "ramp"), arguments.node.span))


def _formula(arguments: Arguments, name: str) -> Formula:
    return arguments.schedules[name].formula if name in arguments.schedules else (float(arguments[name]),)
