"""The functions that choose among the samples of each prompt."""

from dataclasses import replace

from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.arguments import BAD_ARGUMENT, WRONG_TYPE, Arguments
from distrl.compiler.graph.lineage import require_same_rows
from distrl.compiler.graph.losses import temperature_marks
from distrl.compiler.graph.values import Graph, Operand, Result
from distrl.compiler.plan.calls import Call, Conform, Draw, Filter, Function, Generate, KeptRewards
from distrl.compiler.plan.graph import ancestry, sampling_of
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.wording import shortened

NO_BASELINE = Check(
    "no-baseline",
    "error",
    """Rows are compared within groups that cannot differ.

    `grpo`, `rloo`, `informative`, `best` and `pairs` compare the samples of one prompt. With `n = 1`, or greedy
    decoding, nothing is learnt. `reinforce`, `remax` and `gae` need no groups.""",
    example="""
      pipeline {
    -   samples = rollout.generate(questions)
    +   samples = rollout.generate(questions, n = 8)
        actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
        rollout.sync(actor)
      }""",
    context=REINFORCED,
)


def lower_filter(arguments: Arguments) -> Operand:
    graph, samples, name = arguments.graph, arguments["samples"], arguments.builtin.name
    by = "rewards" if name == "informative" else "by"
    rewards, refill, k = arguments[by], arguments.values.get("refill", 0), arguments.values.get("k", 1)
    require_same_rows(graph, samples, arguments.span("samples"), rewards, arguments.span(by))
    require_groups(arguments, samples)
    sources = ancestry(graph.calls, [samples.id, rewards.id])
    if refill and (inner := next((call for call in sources if isinstance(call, Filter)), None)):
        message = "only the first filter of some samples can refill them"
        first = Label(graph.places[inner.id].span, "the first filter")
        raise Refusal(BAD_ARGUMENT(message, arguments.mark("refill"), first, help="move `refill` there"))
    sources = _with_observers(graph, sources) if refill else sources
    value = replace(samples.describing("pairs" if name == "pairs" else "samples"), lineage=None)
    if name != "informative":
        if k >= value.group:
            message = f"`best` would keep all {value.group:,} samples of each prompt"
            raise Refusal(BAD_ARGUMENT(message, arguments.mark("k"), help=f"write a `k` below {value.group:,}"))
        value = replace(value, rows=value.rows and value.rows // value.group * k, group=k)
    fields = {"samples": samples.id, "rewards": rewards.id, "redo": tuple(call.id for call in sources)}
    return graph.result(graph.add(Filter, name, arguments.place, value, keep=name, k=k, refill=refill, **fields))


def lower_kept_rewards(arguments: Arguments) -> Operand:
    graph, samples = arguments.graph, arguments["samples"]
    maker, given = graph.calls[samples.id], arguments["rewards"]
    if given:
        _require_kept_from(arguments, samples, given)
    elif not isinstance(maker, Filter | Conform) or maker.rewards is None:
        message = "`rewards_of` takes samples that were chosen by their rewards, and these were not filtered"
        if isinstance(maker, Conform):
            message = (
                f"`{maker.maker}` is given no rewards of these samples, or several of which none is named `reward`"
            )
        raise Refusal(WRONG_TYPE(message, arguments.span("samples"), help="score them with a reward role"))
    elif graph.result(maker.rewards).value.type != "rewards" and isinstance(maker, Filter) and not maker.refill:
        chosen = Label(graph.places[maker.rewards].span, "they were chosen by this")
        help = f"name the rewards that you mean: `rewards_of({shortened(arguments.span('samples').text)}, reward)`"
        raise Refusal(
            WRONG_TYPE("these rows were chosen by values that are no rewards", arguments.node.span, chosen, help=help)
        )
    source = given or graph.result(getattr(maker, "rewards", ""))
    value, fields = (
        samples.describing("rewards", source.value.grain),
        {"rewards": given.id, "rows": given.rows} if given else {},
    )
    return graph.result(graph.add(KeptRewards, "rewards_of", arguments.place, value, samples=samples.id, **fields))


def _require_kept_from(arguments: Arguments, samples: Result, rewards: Result) -> None:
    graph, call = arguments.graph, arguments.graph.calls[samples.id]
    while isinstance(call, Filter) and call.id != rewards.rows:
        if call.refill:
            message = "a filter that refills keeps rows which these rewards never saw"
            help = "filter by them and leave them out here, or score the kept samples"
            raise Refusal(BAD_ARGUMENT(message, arguments.span("rewards"), graph.places[call.id].span, help=help))
        call = graph.calls[call.samples]
    require_same_rows(graph, graph.result(call.id), arguments.span("samples"), rewards, arguments.span("rewards"))


def _with_observers(graph: Graph, sources: list[Call]) -> list[Call]:
    """Steps of the user's that only take note of these samples, as a curriculum's does, see those of a refill too."""
    ids = {call.id for call in sources}
    for call in graph.calls.values():
        if isinstance(call, Function) and call.result and call.result.type == "metrics":
            further = [each for each in ancestry(graph.calls, [call.id]) if each.id not in ids]
            is_alike = all(
                set(it.guards) <= set(graph.guards) and not isinstance(it, Draw | Generate | Filter) for it in further
            )
            if is_alike and call.rows in ids:
                ids.update(each.id for each in further)
    return [call for id, call in graph.calls.items() if id in ids]


def require_groups(arguments: Arguments, rows: Result) -> None:
    spec, graph, name = arguments.context.spec, arguments.graph, arguments.builtin.name
    sampling = sampling_of(graph.calls, rows.rows)
    assert sampling is not None
    start = f"`{name}` compares the samples of a prompt"
    if sampling.n == 1:
        n = graph.at(sampling.id, "n")
        marks = spec.mark(n, "groups of 1") if n else [Label(graph.places[sampling.id].span, "n = 1 by default")]
        other = "" if name not in ("grpo", "rloo") else ", or use `reinforce` or `gae`, which need no groups"
        message, help = f"{start}, and with n = 1 each group has one", f"generate with `n = 2` or more{other}"
    elif rows.value.group == 1:
        marks = [Label(graph.places[rows.rows].span, "keeps one of each prompt")]
        message, help = f"{start}, and each group has one left", "keep more, or train on them with `cross_entropy`"
    elif sampling.temperature == 0:
        marks = temperature_marks(spec, graph, sampling)
        message, help = (
            f"{start}, and at temperature 0 all {sampling.n} are the same",
            "sample at a temperature above 0",
        )
    elif (getattr(spec.roles[sampling.role], "top_k", 0) if sampling.top_k is None else sampling.top_k) == 1:
        marks = spec.mark(graph.at(sampling.id, "top_k") or f"{sampling.role}.top_k", "greedy")
        message, help = f"{start}, and with top_k = 1 all {sampling.n} are the same", "raise `top_k`, or remove it"
    else:
        return
    raise Refusal(NO_BASELINE(message, arguments.node.span, marks, help=help))
