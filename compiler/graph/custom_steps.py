"""Steps of the user's own: a function or a worker's method, whose result has a declared type."""

from collections.abc import Sequence
from dataclasses import replace

from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.arguments import Arguments, passed_argument
from distrl.compiler.graph.lineage import require_same_rows
from distrl.compiler.graph.signatures import VALUES
from distrl.compiler.graph.values import Graph, Place, Result
from distrl.compiler.plan.calls import Conform, Function, Value
from distrl.compiler.plan.losses import ROWS
from distrl.compiler.user_code import check_call, find_symbol
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.source import Span
from distrl.dsl.wording import shortened

BAD_STEP = Check(
    "bad-step",
    "error",
    """A function or method declares a type that nothing which it is given can lead to.

    Prompts and samples take the place of some that it is given, whose number and lengths bound theirs. Rewards,
    advantages and other values describe the rows that it is given, or is given values of.""",
    example="""
      pipeline {
    -   prompts = custom_step("mine.py:easiest", returns = prompts)
    +   prompts = custom_step("mine.py:easiest", returns = prompts, drawn = questions)
        samples = rollout.generate(prompts, n = 4)
        actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
        rollout.sync(actor)
      }""",
    context=REINFORCED,
    files={"mine.py": "def easiest(drawn=None):\n    return [0, 1, 2]\n"},
)
_OFFERED = ("step", "state", "rng")
_OFFERED_WITH_ROWS = ("ids", "data_rows")

# A value that the step is given, and where that is written.
Given = tuple[Result, Span]


def lower_custom_step(arguments: Arguments) -> Result:
    context, graph, span = arguments.context, arguments.graph, arguments.node.span
    function = find_symbol(context, arguments["function"], "function", arguments.span("function"))
    kwargs, given = {}, []
    for name, operand in arguments.more.items():
        if isinstance(operand, Result):
            arguments.read(name, ("prompts", *ROWS, *VALUES, "batch"), operand)
            given.append((operand, arguments.span(name)))
        kwargs[name] = passed_argument(context, graph, "custom_step", name, arguments.place.arguments[name], operand)
    rows = next((each.rows for each, _ in given if each.value.type != "batch"), None)
    if signature := context.symbols[function].signature(function.name):
        offered = [name for name in (*_OFFERED, *_OFFERED_WITH_ROWS * bool(rows)) if name in signature.keywords]
        spans = dict.fromkeys(offered, span) | {name: arguments.span(name) for name in kwargs}
        check_call(function.name, signature, 0, spans, span)
    value = Value(type="metrics" if arguments["returns"] == "metrics" else "batch")
    fields = {"function": function, "kwargs": kwargs, "has_state": not signature or "state" in signature.keywords}
    id = graph.add(Function, function.name, arguments.place, value, rows=rows, **fields)
    return conformed(graph, graph.result(id), arguments["returns"], function.name, given, span)


def conformed(graph: Graph, returned: Result, type: str, maker: str, given: Sequence[Given], span: Span) -> Result:
    if type in ("batch", "metrics"):
        return returned
    makes_rows = type in ("prompts", "samples")
    takes = (type,) if makes_rows else ("prompts", *ROWS, *VALUES)
    fitting = [(each, place) for each, place in given if each.value.type in takes]
    if not fitting:
        wanted = (
            f"no {type} whose place those could take" if makes_rows else "nothing that says which rows they describe"
        )
        help = f"pass it {'some' if makes_rows else 'the samples, or a value of them'}"
        raise Refusal(BAD_STEP(f"`{maker}` returns {type}, but is given {wanted}", span, help=help))
    (first, first_place), rewards = fitting[0], None
    value = first.describing(type)  # type: ignore[arg-type]
    if makes_rows:
        value = replace(value, lineage=None)
        own = [each.id for each, _ in given if each.value.type == "rewards" and each.rows == first.rows]
        named = getattr(graph.calls[returned.id], "kwargs", {}).get("reward")
        meant = [named.call] if named and named.call in own else own
        rewards = meant[0] if type == "samples" and len(meant) == 1 else None
    else:
        for other, place in fitting[1:]:
            require_same_rows(graph, first, first_place, other, place)
        if type in ("advantages", "token_values") and graph.result(first.rows).value.type == "prompts":
            message = f"{type} are of trained tokens, and `{shortened(first_place.text)}` has none"
            raise Refusal(BAD_STEP(message, span, first_place, help="pass it samples"))
    fields = {"returned": returned.id, "rows": first.rows, "rewards": rewards, "maker": maker}
    return graph.result(graph.add(Conform, f"{graph.stems[returned.id]}.result", Place(span, {}), value, **fields))
