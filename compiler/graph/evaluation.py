"""`evaluate` blocks, and the measures that they report."""

from collections.abc import Callable, Sequence

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.arguments import BAD_ARGUMENT, WRONG_TYPE, Arguments, read
from distrl.compiler.graph.losses import WRONG_LOSS, check_loss
from distrl.compiler.graph.values import Graph, Operand, Result
from distrl.compiler.plan.calls import (
    NEVER,
    Call,
    Filter,
    Generate,
    GroupScore,
    Guard,
    Infer,
    MeasureLoss,
    Score,
    Sync,
    Train,
    Value,
)
from distrl.compiler.plan.graph import inputs_of
from distrl.compiler.plan.roles import Symbol
from distrl.compiler.plan.wording import counted
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.schema.forms import Whole
from distrl.dsl.schema.roles import Reward
from distrl.dsl.wording import listing

BAD_EVALUATION = Check(
    "bad-evaluation",
    "error",
    """An `evaluate` block would change the run, or depends on a step of it.

    It also runs before the first step, and alone in `distrl eval`. So it trains nothing, uses no value from outside,
    and neither holds another block nor stands in one. Its generators always have their policy's latest weights.""",
    example="""
      pipeline {
        samples = rollout.generate(questions, n = 4)
        actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
        rollout.sync(actor)
    -   evaluate { report(accuracy = judge.score(samples)) }
    +   evaluate { report(accuracy = judge.score(rollout.generate(questions))) }
      }""",
    context=REINFORCED,
)
OWN_VALUES = "an evaluation makes its own values, from its own data"
_MEASURABLE = ("cross_entropy", "dpo", "kl", "custom")


def guard_of(context: Context, graph: Graph, node: syntax.Evaluate, value: Callable[[syntax.Expr], Operand]) -> Guard:
    period = node.period and read(context, graph, "every", "N", node.period, Whole(), value(node.period))
    return Guard("every", period or NEVER, evaluation=True)


def check_evaluations(context: Context, graph: Graph) -> bool:
    """Whether they are sound."""
    calls, errors = list(graph.calls.values()), context.error_count
    for call in calls:
        if call.evaluates and (fault := _fault(graph, calls, call)):
            context.report(BAD_EVALUATION(fault[0], graph.places[call.id].span, help=fault[1]))
    return context.error_count == errors


def _fault(graph: Graph, calls: Sequence[Call], call: Call) -> tuple[str, str] | None:
    if isinstance(call, Train):
        return "an evaluation cannot train", f"for a held-out loss, write `report(NAME = {call.role}.loss(..))`"
    if isinstance(call, Filter) and call.refill:
        return "an evaluation reads all rows at once, so it has none to refill with", "remove `refill`"
    if not all(graph.calls[id].evaluates for id in inputs_of(call)):
        return "this call uses a value from outside its `evaluate` block", OWN_VALUES
    if isinstance(call, Sync):
        outside = [it for it in calls if getattr(it, "role", None) == call.role and not it.evaluates]
        generates = any(isinstance(it, Generate) and it.role == call.role for it in calls)
        if outside or not generates or graph.lags[call.id]:
            help = "only a generator that does nothing but evaluate syncs here, without a `lag`"
            return f"this sync would change `{call.role}` for the rest of the run", help
    return None


def lower_loss(arguments: Arguments, rows: Result) -> str:
    context, graph, role, place = arguments.context, arguments.graph, arguments.role, arguments.place
    for term, span in arguments["loss"].terms:
        signature = term.function and context.symbols[term.function].signature(term.function.name)
        if term.kind not in _MEASURABLE or (signature and "entropy" in signature.required):
            help = f"it takes {listing(_MEASURABLE[:-1])}, and custom losses that need only log-probs"
            raise Refusal(WRONG_LOSS("`loss` cannot measure this term", span, help=help))
        if term.schedules:
            help = "give the term fixed numbers, so that steps can be compared"
            raise Refusal(WRONG_LOSS("a measured loss cannot change with the step", span, help=help))
    errors = context.error_count
    check_loss(arguments, rows)
    if context.error_count > errors:
        raise Refusal
    scores = graph.add(Infer, f"{role}.log_probs", place, rows.describing("log_probs"), role=role, rows=rows.id)
    loss = tuple(term.term for term in arguments["loss"].terms)
    fields = {"rows": rows.id, "scores": scores, "loss": loss, "average": arguments["average"]}
    return graph.add(MeasureLoss, f"{role}.loss", place, Value(type="metrics"), **fields)


def lower_group_score(arguments: Arguments) -> Operand:
    graph, name, rewards = arguments.graph, arguments.builtin.name, arguments["rewards"]
    samples = graph.result(rewards.rows)
    if samples.value.type != "samples":
        message = f"`{name}` takes the rewards of samples, and these are of {samples.value.type}"
        raise Refusal(WRONG_TYPE(message, arguments.span("rewards")))
    k, n = arguments["k"] or samples.value.group, samples.value.group
    if k > n:
        made = Label(graph.places[samples.id].span, f"{counted(n, 'sample')} of each prompt")
        message = f"`{name}` cannot choose {k:,} of {counted(n, 'sample')}"
        raise Refusal(BAD_ARGUMENT(message, arguments.mark("k"), made, help=f"generate with `n = {k}` or more"))
    fields = {"kind": name, "samples": samples.id, "rewards": rewards.id, "k": k}
    if name == "majority":
        fields["by"] = _voted_key(arguments, graph.calls[rewards.id])
    value = rewards.describing("row_values")
    return graph.result(graph.add(GroupScore, name, arguments.place, value, **fields))


def _voted_key(arguments: Arguments, maker: Call) -> str:
    context, span, key = arguments.context, arguments.span("rewards"), arguments["by"] or "answer"
    role = context.spec.roles[maker.role] if isinstance(maker, Score) else None
    if not isinstance(role, Reward) or role.judge:
        message = "`majority` needs each sample's answer, which only a rule's or a function's own `score` has"
        raise Refusal(WRONG_TYPE(message, span, help="write `majority(ROLE.score(samples))`"))
    if role.rule:
        return "answer"
    module = context.symbols.get(Symbol(*role.function)) if role.function else None
    keys = module.returned_keys(role.function.name) if module and role.function else None
    if keys is not None and key not in keys:
        help = f'let it return `{{"score": .., "{key}": ..}}`, or name another key with `by = "NAME"`'
        raise Refusal(BAD_ARGUMENT(f"the reward's function returns no `{key}` to vote on", span, help=help))
    return str(key)
