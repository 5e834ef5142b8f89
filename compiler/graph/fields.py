"""`samples.length`, `samples.difficulty` and `reward.format`: a number for each row."""

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.signatures import METHODS
from distrl.compiler.graph.values import Declaration, Graph, Operand, Place, Result, described
from distrl.compiler.plan.calls import Call, Field, Filter, KeptRewards, Score
from distrl.compiler.plan.graph import data_of, sampling_of
from distrl.compiler.plan.losses import ROWS
from distrl.compiler.plan.roles import Symbol
from distrl.compiler.words import did_you_mean
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.wording import listing

UNKNOWN_FIELD = Check(
    "unknown-field",
    "error",
    """A value is asked for a field that it cannot have.

    Rows have `length` and their data's numeric columns, samples also `truncated`, and pairs `chosen`. Rewards have the
    parts that their function returns beside `score`. The columns are checked when the data is read.""",
    example="""
      pipeline {
        samples = rollout.generate(questions, n = 4)
        reward = judge.score(samples)
    -   actor.train(samples, loss = ppo_clip(grpo(reward - 0.01 * reward.length)))
    +   actor.train(samples, loss = ppo_clip(grpo(reward - 0.01 * samples.length)))
        rollout.sync(actor)
      }""",
    context=REINFORCED,
)
_OWN = ("length", "truncated", "chosen")


def lower_field(context: Context, graph: Graph, node: syntax.Field, owner: Operand) -> Result:
    name, whose = node.name.name, node.owner.name
    if not isinstance(owner, Result) or owner.value.type not in ("prompts", "rewards", *ROWS):
        help = "rows have fields, and so have the rewards that a function gave"
        if isinstance(owner, Declaration):
            help = f"a method is called: `{whose}.{METHODS[name].signature if name in METHODS else f'{name}(..)'}`"
        raise Refusal(
            UNKNOWN_FIELD(f"`{whose}` is {described(owner)}, and has no field `{name}`", node.span, help=help)
        )
    if owner.value.type == "rewards":
        _check_part(context, graph, node, owner)
        kind, value = "part", owner.describing("rewards")
    else:
        _check_rows(context, graph, node, owner)
        kind, value = name if name in _OWN else "column", owner.describing("row_values")
    return graph.result(
        graph.add(Field, f"field.{name}", Place(node.span, {}), value, rows=owner.id, kind=kind, name=name)
    )


def _check_rows(context: Context, graph: Graph, node: syntax.Field, rows: Result) -> None:
    name, type, data = node.name.name, rows.value.type, data_of(graph.calls, rows.id)
    if name == "truncated" and not sampling_of(graph.calls, rows.id):
        message = f"only sampled rows can be `truncated`, and these {type} are from `{data}`"
    elif name == "chosen" and type != "pairs":
        message = f"only a side of a pair is `chosen`, and these rows are {type}"
    elif name not in _OWN and context.kind(data) == "random":
        message = f"`{data}` is random, and has no column `{name}`"
    else:
        return
    raise Refusal(UNKNOWN_FIELD(message, node.span))


def _check_part(context: Context, graph: Graph, node: syntax.Field, rewards: Result) -> None:
    name, maker = node.name.name, _through_filters(graph, graph.calls[rewards.id])
    function = getattr(context.spec.roles[maker.role], "function", None) if isinstance(maker, Score) else None
    if function is None:
        message = f"`{node.owner.name}` has no part `{name}`: only the rewards that one function gave have parts"
        help = (
            f"`{name}` is a field of the samples"
            if name in _OWN
            else 'it returns them as `{"score": .., "format": ..}`'
        )
        raise Refusal(UNKNOWN_FIELD(message, node.span, Label(graph.places[maker.id].span, "made here"), help=help))
    module = context.symbols.get(Symbol(*function))
    keys = module.returned_keys(function.name) if module else None
    if keys is not None and name not in (
        parts := [key for key in keys if key != ("score" if "score" in keys else "reward")]
    ):
        advice = did_you_mean(name, parts, node.name.span, f"it returns {listing(parts) or 'no part'}")
        raise Refusal(UNKNOWN_FIELD(f"`{function.name}` returns no part `{name}`", node.name.span, **advice))


def _through_filters(graph: Graph, call: Call) -> Call:
    while isinstance(call, KeptRewards) and isinstance(kept := graph.calls[call.samples], Filter):
        call = graph.calls[call.rewards or kept.rewards]
    return call
