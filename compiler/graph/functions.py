"""The pipeline's functions: advantages, loss terms and reports."""

from collections.abc import Callable
from typing import Any

from distrl.compiler.examples import SUPERVISED
from distrl.compiler.graph.arguments import (
    ANYTHING,
    BAD_ARGUMENT,
    MISSING_ARGUMENT,
    WRONG_TYPE,
    Arguments,
)
from distrl.compiler.graph.arithmetic import by_token, expression_of
from distrl.compiler.graph.custom_steps import lower_custom_step
from distrl.compiler.graph.evaluation import lower_group_score
from distrl.compiler.graph.groups import NO_BASELINE, lower_filter, lower_kept_rewards, require_groups
from distrl.compiler.graph.lineage import OTHER_ROWS, require_same_rows
from distrl.compiler.graph.numeric import lower_numeric
from distrl.compiler.graph.schedules import is_schedule
from distrl.compiler.graph.signatures import VALUES
from distrl.compiler.graph.values import Constant, Loss, Operand, Result, Term
from distrl.compiler.plan.calls import Advantage, Argument, Generate, LossTerm, Overlong, Report
from distrl.compiler.plan.graph import sampling_of
from distrl.compiler.plan.guards import first_step
from distrl.compiler.plan.roles import Symbol
from distrl.compiler.user_code import check_call, find_symbol
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.schema.forms import Real

REPORTED_TWICE = Check(
    "reported-twice",
    "error",
    "Two values would be logged under one name in the same step, or under a name that every step logs.",
    example="""
      pipeline {
        metrics = actor.train(chats, loss = cross_entropy())
    -   report(step = metrics)
    +   report(update = metrics)
      }""",
    context=SUPERVISED,
)
_ALWAYS_LOGGED = ("step", "seconds", "tokens", "tokens_per_second")


def lower_function(arguments: Arguments) -> Operand:
    by_result: dict[str, Callable[[Arguments], Operand]] = {
        "advantages": _advantages,
        "loss": _loss,
        "nothing": _report,
    }
    by_result |= {"samples": lower_filter, "pairs": lower_filter, "schedule": lower_numeric, "value": lower_numeric}
    by_name = {"overlong": _overlong, "rewards_of": lower_kept_rewards, "custom_step": lower_custom_step}
    by_name |= {"pass_at": lower_group_score, "majority": lower_group_score}
    return (by_name.get(arguments.builtin.name) or by_result[arguments.builtin.gives])(arguments)


def _advantages(arguments: Arguments) -> Operand:
    graph, name, rewards, values = arguments.graph, arguments.builtin.name, arguments["rewards"], None
    if graph.result(rewards.rows).value.type != "samples":
        message = f"`{name}` takes the rewards of samples, and these are of {graph.result(rewards.rows).value.type}"
        raise Refusal(WRONG_TYPE(message, arguments.span("rewards")))
    if name in ("grpo", "rloo"):
        require_groups(arguments, rewards)
    if name == "gae":
        values = arguments["values"]
        require_same_rows(graph, rewards, arguments.span("rewards"), values, arguments.span("values"))
    if name == "remax":
        values = arguments["baseline"]
        _require_baseline(arguments, rewards, values)
    function, settings = _function(arguments), arguments.settings | _constants(arguments)
    if function and (signature := arguments.context.symbols[function].signature(function.name)):
        given = [*settings, *{"lengths"}.intersection(signature.keywords).difference(signature.positional[:1])]
        check_call(function.name, signature, 1, {key: arguments.span(key) for key in given}, arguments.node.span)
    id = graph.add(
        Advantage,
        name,
        arguments.place,
        rewards.describing("advantages"),
        kind="custom" if function else name,
        samples=rewards.rows,
        rewards=rewards.id,
        values=values and values.id,
        settings=settings,
        schedules=arguments.schedules,
        function=function,
    )
    return graph.result(id)


def _require_baseline(arguments: Arguments, rewards: Result, baseline: Result) -> None:
    """The baseline's rows must be the groups of the rewards, in order."""
    graph, span = arguments.graph, arguments.span("baseline")
    own, other = graph.calls[rewards.rows], graph.calls[baseline.rows]
    help = "write `remax(reward, judge.score(rollout.generate(PROMPTS, temperature = 0)))`"
    if not isinstance(own, Generate) or not isinstance(other, Generate):
        message = "`remax` pairs rows by their prompt, so it takes the rewards of samples as `generate` gave them"
        raise Refusal(WRONG_TYPE(message, span if isinstance(own, Generate) else arguments.span("rewards"), help=help))
    marks = [Label(graph.places[other.id].span, "the baseline's samples")]
    if own is other:
        raise Refusal(NO_BASELINE("`remax` would compare each sample with itself", span, marks, help=help))
    if other.prompts != own.prompts:
        message = "the baseline is of other prompts than the rewards"
        marks.append(Label(graph.places[own.id].span, "the samples of the rewards"))
        raise Refusal(OTHER_ROWS(message, span, marks, help=help))
    if other.n != 1:
        message = f"a baseline is one reward for each prompt, and this has {other.n}"
        raise Refusal(BAD_ARGUMENT(message, span, marks, help=help))


def _function(arguments: Arguments) -> Symbol | None:
    named = arguments.values.get("function")
    return named and find_symbol(arguments.context, named, "function", arguments.span("function"))


def _constants(arguments: Arguments, skipped: tuple[str, ...] = ()) -> dict[str, Any]:
    """One that is a schedule joins the call's schedules."""
    given = {name: operand for name, operand in arguments.more.items() if name not in skipped}
    return {name: arguments.read(name, Real() if is_schedule(it) else ANYTHING, it) for name, it in given.items()}


def _loss(arguments: Arguments) -> Operand:
    inputs = {name: it.id for name, it in arguments.values.items() if isinstance(it, Result) and name != "where"}
    for name, operand in arguments.more.items():
        if not (isinstance(operand, Constant) or is_schedule(operand)):
            inputs[name] = arguments.read(name, VALUES, operand).id
    settings, function = arguments.settings | _constants(arguments, tuple(inputs)), _function(arguments)
    for name in {"cap", "keep"} - arguments.place.arguments.keys():
        if settings.get(name) is None:  # `cap = off` differs from one that is left to `train`
            settings.pop(name, None)
    signature = function and arguments.context.symbols[function].signature(function.name)
    # Where a decorator hides the function's parameters, it may name them.
    names_old = function is not None and (not signature or "old_log_probs" in signature.keywords)
    term = LossTerm(
        kind="custom" if function else arguments.builtin.name,  # type: ignore[arg-type]
        inputs=inputs,
        per=settings.pop("per", "row"),
        settings=settings,
        schedules=arguments.schedules,
        where=_mask(arguments),
        function=function,
        reads_old=names_old and "old_log_probs" not in arguments.more,
    )
    return Loss((Term(term, arguments.node.span),))


def _mask(arguments: Arguments) -> str | None:
    if (given := expression_of(arguments["where"])) is None:
        return None
    span = arguments.span("where")
    if given.grain == "both":
        message = "`where` takes a number for each row or one for each token, and these rewards have both"
        raise Refusal(WRONG_TYPE(message, span, help="compare their total: `where = sum(..) > 0`"))
    if given.first and arguments.graph.result(given.first.rows).value.type == "prompts":
        raise Refusal(WRONG_TYPE("`where` is of prompts, which are not trained", span, help="take it from the samples"))
    mask = given._replace(formula=(*by_token(given), 0.0, "spread", "!="), type="token_values", grain="token")
    result = arguments.graph.settle(mask, span)
    assert isinstance(result, Result)
    return result.id


def _overlong(arguments: Arguments) -> Operand:
    graph, samples, buffer = arguments.graph, arguments["samples"], arguments["buffer"]
    limit, sampling = samples.value.token_limit, sampling_of(graph.calls, samples.id)
    if sampling and buffer > limit:
        raise Refusal(
            BAD_ARGUMENT(
                f"a buffer of {buffer:,} tokens is longer than the {limit:,} that `{sampling.role}` samples at most",
                arguments.mark("buffer"),
                arguments.context.spec.mark(
                    f"{sampling.environment}.max_tokens"
                    if sampling.environment
                    else graph.at(sampling.id, "max_new_tokens") or f"{sampling.role}.max_new_tokens"
                ),
                help=f"write a buffer of at most {limit:,}",
            )
        )
    value, place = samples.describing("rewards"), arguments.place
    return graph.result(graph.add(Overlong, "overlong", place, value, samples=samples.id, limit=limit, buffer=buffer))


def _report(arguments: Arguments) -> Operand:
    graph = arguments.graph
    if not arguments.more:
        message = "`report` has nothing to log"
        raise Refusal(MISSING_ARGUMENT(message, arguments.node.span, help="write `report(NAME = value)`"))
    for name, operand in arguments.more.items():
        if isinstance(operand, Constant) or is_schedule(operand):
            number = arguments.read(name, Real(), operand)
            value = Argument(constant=number, schedule=arguments.schedules.get(name))
        else:
            value = Argument(call=arguments.read(name, ("metrics", *VALUES), operand).id)
        others = [
            Label(graph.places[call.id].span, "also here")
            for call in graph.calls.values()
            if isinstance(call, Report) and call.name == name and first_step(call.guards + graph.guards)
        ]
        if others or name in _ALWAYS_LOGGED:
            message = f"`{name}` is {'reported twice in one step' if others else 'logged by every step already'}"
            raise Refusal(REPORTED_TWICE(message, arguments.node.span, others, help="choose another name"))
        graph.add(Report, f"report.{name}", arguments.place, name=name, value=value)
    return None
