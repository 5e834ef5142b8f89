"""The pipeline's functions: advantages, filters, loss terms and reports."""

from dataclasses import replace
from typing import Any

from distrl.compiler.examples import REINFORCED, SUPERVISED
from distrl.compiler.graph.arguments import BAD_ARGUMENT, MISSING_ARGUMENT, WRONG_TYPE, Arguments, plain_constant
from distrl.compiler.graph.lineage import OTHER_ROWS, require_same_rows
from distrl.compiler.graph.losses import temperature_marks
from distrl.compiler.graph.values import Constant, Loss, Operand, Result, Term
from distrl.compiler.plan.calls import Advantage, Argument, Filter, Generate, KeptRewards, LossTerm, Overlong, Report
from distrl.compiler.plan.graph import ancestry, sampling_of
from distrl.compiler.plan.guards import first_step
from distrl.compiler.plan.roles import Symbol
from distrl.compiler.user_code import check_call, find_symbol
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.schema.forms import Real

NO_BASELINE = Check(
    "no-baseline",
    "error",
    """Rows are compared within groups that cannot differ.

    `grpo`, `rloo` and `informative` compare the samples of one prompt. With `n = 1`, or greedy decoding, every
    advantage is zero and nothing is learnt. `reinforce`, `remax` and `gae` need no groups.""",
    example="""
      pipeline {
    -   samples = rollout.generate(questions)
    +   samples = rollout.generate(questions, n = 8)
        actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
        rollout.sync(actor)
      }""",
    context=REINFORCED,
)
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
_PER_TOKEN = ("advantages", "log_probs", "values", "rewards")
_ALWAYS_LOGGED = ("step", "seconds", "tokens", "tokens_per_second")


def lower_function(arguments: Arguments) -> Operand:
    by_result = {"advantages": _advantages, "loss": _loss, "samples": _filter, "nothing": _report}
    by_name = {"overlong": _overlong, "rewards_of": _kept_rewards}
    return (by_name.get(arguments.builtin.name) or by_result[arguments.builtin.gives])(arguments)


def _advantages(arguments: Arguments) -> Operand:
    graph, name, rewards, values = arguments.graph, arguments.builtin.name, arguments["rewards"], None
    if sampling_of(graph.calls, rewards.rows) is None:
        message = f"`{name}` takes the rewards of samples, and these are of {graph.result(rewards.rows).value.type}"
        raise Refusal(WRONG_TYPE(message, arguments.span("rewards")))
    if name in ("grpo", "rloo"):
        _require_groups(arguments, rewards)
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
        function=function,
    )
    return graph.result(id)


def _require_groups(arguments: Arguments, rows: Result) -> None:
    spec, graph, name = arguments.context.spec, arguments.graph, arguments.builtin.name
    sampling = sampling_of(graph.calls, rows.rows)
    assert sampling is not None
    start = f"`{name}` compares the samples of a prompt"
    if sampling.n == 1:
        n = graph.at(sampling.id, "n")
        marks = spec.mark(n, "groups of 1") if n else [Label(graph.places[sampling.id].span, "n = 1 by default")]
        other = "" if name == "informative" else ", or use `reinforce` or `gae`, which need no groups"
        message, help = f"{start}, and with n = 1 each group has one", f"generate with `n = 2` or more{other}"
    elif sampling.temperature == 0:
        marks = temperature_marks(spec, graph, sampling)
        message, help = (
            f"{start}, and at temperature 0 all {sampling.n} are the same",
            "sample at a temperature above 0",
        )
    elif getattr(spec.roles[sampling.role], "top_k", 0) == 1:
        marks = spec.mark(f"{sampling.role}.top_k", "greedy")
        message, help = f"{start}, and with top_k = 1 all {sampling.n} are the same", "raise `top_k`, or remove it"
    else:
        return
    raise Refusal(NO_BASELINE(message, arguments.node.span, marks, help=help))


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
    context, graph, function = arguments.context, arguments.graph, arguments.builtin.name
    return {
        name: plain_constant(context, graph, function, name, arguments.place.arguments[name], operand)
        for name, operand in arguments.more.items()
        if name not in skipped
    }


def _loss(arguments: Arguments) -> Operand:
    inputs = {name: value.id for name, value in arguments.values.items() if isinstance(value, Result)}
    for name, operand in arguments.more.items():
        if not isinstance(operand, Constant):
            inputs[name] = arguments.read(name, _PER_TOKEN, operand).id
    term = LossTerm(
        kind=arguments.builtin.name.removesuffix("_loss") if arguments.builtin.more else arguments.builtin.name,  # type: ignore[arg-type]
        inputs=inputs,
        settings=arguments.settings | _constants(arguments, tuple(inputs)),
        function=_function(arguments),
    )
    return Loss((Term(term, arguments.node.span),))


def _overlong(arguments: Arguments) -> Operand:
    graph, samples, buffer = arguments.graph, arguments["samples"], arguments["buffer"]
    limit, sampling = samples.value.new_tokens, sampling_of(graph.calls, samples.id)
    if sampling and buffer > limit:
        raise Refusal(
            BAD_ARGUMENT(
                f"a buffer of {buffer:,} tokens is longer than the {limit:,} that `{sampling.role}` samples at most",
                arguments.mark("buffer"),
                arguments.context.spec.mark(f"{sampling.role}.max_new_tokens"),
                help=f"write a buffer of at most {limit:,}",
            )
        )
    value, place = samples.describing("rewards"), arguments.place
    return graph.result(graph.add(Overlong, "overlong", place, value, samples=samples.id, limit=limit, buffer=buffer))


def _filter(arguments: Arguments) -> Operand:
    graph, samples, rewards, refill = arguments.graph, arguments["samples"], arguments["rewards"], arguments["refill"]
    require_same_rows(graph, samples, arguments.span("samples"), rewards, arguments.span("rewards"))
    _require_groups(arguments, samples)
    sources = ancestry(graph.calls, [samples.id, rewards.id])
    if refill and (inner := next((call for call in sources if isinstance(call, Filter)), None)):
        message = "only the first filter of some samples can refill them"
        first = Label(graph.places[inner.id].span, "the first filter")
        raise Refusal(BAD_ARGUMENT(message, arguments.mark("refill"), first, help="move `refill` there"))
    id = graph.add(
        Filter,
        "informative",
        arguments.place,
        replace(samples.describing("samples"), lineage=None),
        samples=samples.id,
        rewards=rewards.id,
        refill=refill,
        redo=tuple(call.id for call in sources),
    )
    return graph.result(id)


def _kept_rewards(arguments: Arguments) -> Operand:
    graph, samples = arguments.graph, arguments["samples"]
    if not isinstance(graph.calls[samples.id], Filter):
        message = "`rewards_of` takes samples that `informative` kept, and these were not filtered"
        raise Refusal(WRONG_TYPE(message, arguments.span("samples"), help="score them with a reward role"))
    value = samples.describing("rewards")
    return graph.result(graph.add(KeptRewards, "rewards_of", arguments.place, value, samples=samples.id))


def _report(arguments: Arguments) -> Operand:
    graph = arguments.graph
    if not arguments.more:
        message = "`report` has nothing to log"
        raise Refusal(MISSING_ARGUMENT(message, arguments.node.span, help="write `report(NAME = value)`"))
    for name, operand in arguments.more.items():
        if isinstance(operand, Constant):
            value = Argument(constant=arguments.read(name, Real(), operand))
        else:
            value = Argument(call=arguments.read(name, ("metrics", *_PER_TOKEN), operand).id)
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
