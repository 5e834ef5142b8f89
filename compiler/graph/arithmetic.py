"""Arithmetic on values, schedules and losses."""

from dataclasses import replace

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.lineage import require_same_rows
from distrl.compiler.graph.schedules import is_schedule, schedule_of
from distrl.compiler.graph.signatures import VALUES
from distrl.compiler.graph.values import Constant, Expression, Graph, Loss, Operand, Result, Term, described, type_of
from distrl.compiler.plan.calls import WEIGHT, Grain
from distrl.compiler.plan.formulas import Formula, Input, Operator, on_numbers
from distrl.dsl.checks import BAD_ARITHMETIC
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.source import Span
from distrl.dsl.wording import shortened

BAD_OPERANDS = Check(
    "bad-operands",
    "error",
    """An operator is applied to values that it has no meaning for.

    Rewards, advantages, log-probs and other values of the same rows combine with each other and with numbers. Losses
    add to losses, and scale by a number or a schedule.""",
    example="""
      pipeline {
        samples = rollout.generate(questions, n = 4)
        advantages = grpo(judge.score(samples))
    -   actor.train(samples, loss = ppo_clip(advantages) * (1 - samples.truncated))
    +   actor.train(samples, loss = ppo_clip(advantages, where = not samples.truncated))
        rollout.sync(actor)
      }""",
    context=REINFORCED,
)
_LARGEST_WEIGHT = 1e30
_MOST_TERMS = 1000
_MOST_ITEMS = 4 * _MOST_TERMS  # in a formula
_SUMS, _PRODUCTS = ("+", "-"), ("*", "/")

# An operand, and where it is written.
Side = tuple[Operand, Span]


def apply(context: Context, graph: Graph, sign: Operator, left: Side, right: Side, span: Span) -> Operand:
    if sign == "/" and number_of(right[0]) == 0:
        raise Refusal(BAD_ARITHMETIC("this divides by zero", span))
    result: Operand
    if isinstance(left[0], Loss) or isinstance(right[0], Loss):
        result = _of_losses(context, graph, sign, left, right, span)
    else:
        result = _of_values(context, graph, sign, left, right, span)
    if result is None:
        raise _refusal(sign, left, right, span)
    return result


def number_of(operand: Operand) -> float | None:
    value = operand.value if isinstance(operand, Constant) else None
    return float(value) if isinstance(value, int | float) else None


def expression_of(operand: Operand) -> Expression | None:
    if (number := number_of(operand)) is not None:
        return Expression((number,))
    if isinstance(operand, Result) and (type := operand.value.type) in VALUES:
        grain: Grain = operand.value.grain if type == "rewards" else "row" if type == "row_values" else "token"
        return Expression(
            (Input(operand.id, type == "rewards" and grain != "token", grain == "token"),), type, grain, operand
        )
    return operand if isinstance(operand, Expression) else None


def constant(number: float, span: Span) -> Constant:
    if not abs(number) <= _LARGEST_WEIGHT:
        raise Refusal(BAD_ARITHMETIC(f"`{shortened(span.text)}` has no value, or too large a one", span))
    return Constant(int(number) if number.is_integer() else number)


def by_token(side: Expression) -> Formula:
    return side.formula if side.grain == "token" else (*side.formula, "spread")


def bounded(formula: Formula, span: Span) -> Formula:
    """Names let a few lines describe a formula of any size."""
    if len(formula) > _MOST_ITEMS:
        raise Refusal(BAD_ARITHMETIC(f"an expression has at most {_MOST_TERMS:,} terms", span))
    return formula


def _of_values(context: Context, graph: Graph, sign: Operator, left: Side, right: Side, span: Span) -> Operand:
    a, b = expression_of(left[0]), expression_of(right[0])
    if a is None or b is None:
        return None
    if isinstance(left[0], Constant) and isinstance(right[0], Constant):
        return constant(on_numbers(sign, number_of(left[0]) or 0, number_of(right[0]) or 0), span)
    if (first := a.first or b.first) is None:
        return Expression(bounded((*a.formula, *b.formula, sign), span))
    if a.first and b.first:
        require_same_rows(graph, a.first, left[1], b.first, right[1])
    type = _type_of(sign, a, b)
    grain: Grain = a.grain if a.grain == b.grain else "token"
    if "both" in (a.grain, b.grain) and type != "advantages" and not _keeps_parts(sign, a, b):
        mixed = left[1] if a.grain == "both" else right[1]
        message = (
            f"`{shortened(mixed.text)}` has a reward for each row and one for each token, and `{sign}` needs one kind"
        )
        raise Refusal(
            BAD_OPERANDS(message, span, help="take each row's total with `sum(..)`, or apply it to the parts")
        )
    if (
        type == "rewards"
        and sign in _SUMS
        and {(it.first is None, it.grain) for it in (a, b)} == {(True, "row"), (False, "token")}
    ):
        message = f"`{shortened(span.text)}` could add the number once to each row, or to each token's reward"
        help = "for each token, add it to the log-probs: `teacher - (own + 0.5)`. For the row, add it to a row's reward"
        raise Refusal(BAD_OPERANDS(message, span, help=help))
    if type == "rewards" and _keeps_parts(sign, a, b):
        # A row's reward is earned once, so it stays apart from those of its tokens.
        if a.grain != b.grain and (sign in _SUMS or "both" in (a.grain, b.grain)):
            grain = "both"
        sides = a.formula + b.formula
    elif grain == "row":
        sides = a.formula + b.formula
    else:
        grain, sides = "token", by_token(a) + by_token(b)
    own = [schedule_of(context, graph, operand, place) for operand, place in (left, right) if is_schedule(operand)]
    return Expression(bounded((*sides, sign), span), type, grain, first, (*a.coefficients, *b.coefficients, *own))


def _keeps_parts(sign: Operator, a: Expression, b: Expression) -> bool:
    return sign in _SUMS or (sign in _PRODUCTS and b.grain == "row") or (sign == "*" and a.grain == "row")


def _type_of(sign: Operator, a: Expression, b: Expression) -> str:
    types, has_tokens = {a.type, b.type} - {"schedule"}, {a.grain, b.grain} != {"row"}
    plain = "token_values" if has_tokens else "row_values"
    if sign not in (*_SUMS, *_PRODUCTS, "min", "max", "pow"):
        return plain
    if "advantages" in types:
        return "advantages"
    if sign == "-" and a.type == b.type == "log_probs":
        return "rewards"
    if "rewards" in types:
        # A row's reward times a mask is that reward at each token, which no return should add up.
        spreads = sign not in _SUMS and has_tokens and all(it.grain == "row" for it in (a, b) if it.type == "rewards")
        return plain if spreads else "rewards"
    return "log_probs" if types == {"log_probs"} and sign != "pow" and (sign in _SUMS or a.type != b.type) else plain


def _of_losses(context: Context, graph: Graph, sign: Operator, left: Side, right: Side, span: Span) -> Loss | None:
    (a, _), (b, _) = left, right
    if isinstance(a, Loss) and isinstance(b, Loss):
        terms = [*a.terms, *(_scaled(term, -1.0 if sign == "-" else 1.0) for term in b.terms)] if sign in _SUMS else []
    else:
        loss, (factor, place) = (a, right) if isinstance(a, Loss) else (b, left)
        if not isinstance(loss, Loss) or not (sign == "*" or (sign == "/" and loss is a)):
            return None
        if (number := number_of(factor)) is not None:
            terms = [_scaled(term, number if sign == "*" else 1 / number) for term in loss.terms]
        elif isinstance(factor, Expression) and is_schedule(factor):
            terms = [_scheduled(context, graph, term, sign, factor.formula, place) for term in loss.terms]
        else:
            return None
    if len(terms) > _MOST_TERMS or any(abs(term.weight) > _LARGEST_WEIGHT for term, _ in terms):
        message = f"a sum has at most {_MOST_TERMS:,} terms, with weights of at most {_LARGEST_WEIGHT:g}"
        raise Refusal(BAD_ARITHMETIC(message, span))
    return Loss(tuple(terms)) if terms else None


def _scaled(written: Term, factor: float) -> Term:
    return written._replace(term=replace(written.term, weight=written.term.weight * factor))


def _scheduled(context: Context, graph: Graph, written: Term, sign: Operator, factor: Formula, span: Span) -> Term:
    term = written.term
    earlier = term.schedules[WEIGHT].formula if WEIGHT in term.schedules else (1.0,)
    schedule = schedule_of(context, graph, Expression(bounded((*earlier, *factor, sign), span)), span)
    return written._replace(term=replace(term, schedules=term.schedules | {WEIGHT: schedule}))


def _refusal(sign: Operator, left: Side, right: Side, span: Span) -> Refusal:
    types = {type_of(left[0]), type_of(right[0])}
    help = "rewards, advantages, log-probs and other values combine with each other and with numbers"
    if "loss" in types:
        help = "losses add to losses, and scale by a number"
        if "log_probs" in types:
            help = "make a loss with `kl(log_probs)`"
        elif sign in _PRODUCTS and types.intersection(VALUES):
            help = "mask a term with its `where`, or scale its advantages"
    elif rows := next((it for it in (left, right) if type_of(it[0]) in ("samples", "examples", "pairs")), None):
        help = f"rows are no numbers, but their fields are: `{shortened(rows[1].text)}.length`"
    if left[1] == span:  # a negation
        return Refusal(BAD_OPERANDS(f"`-` does not apply to {described(right[0])}", span, help=help))
    marks = (Label(place, type_of(operand)) for operand, place in (left, right))
    message = f"`{sign}` does not apply to {described(left[0])} and {described(right[0])}"
    return Refusal(BAD_OPERANDS(message, *marks, help=help))
