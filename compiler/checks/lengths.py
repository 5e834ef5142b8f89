"""The longest row that each role reads, against its model's context and its token budgets."""

from typing import NamedTuple

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.values import Graph
from distrl.compiler.plan.calls import Call, Generate, Infer, Score, Train, Value
from distrl.compiler.plan.graph import data_of, sampling_of
from distrl.compiler.plan.losses import as_passed
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Check, Label
from distrl.dsl.edit import set_keys
from distrl.dsl.wording import listing

PAST_CONTEXT = Check(
    "past-context",
    "error",
    """A row can be longer than the context of a model that reads it.

    A sample is its prompt and its completion, so `max_tokens` and `max_new_tokens` must fit together. A reward model
    has its own tokenizer, and is held to the generator's count.""",
    example="""
      data questions: prompts { path = "questions.jsonl", batch = 16, max_tokens = 64 }
    - role rollout: generator { model = tiny, pool = main, max_new_tokens = 128 }
    + role rollout: generator { model = tiny, pool = main, max_new_tokens = 64 }""",
    context=REINFORCED,
)
SMALL_BUDGET = Check(
    "small-budget",
    "error",
    """`micro_tokens` or `cache_tokens` is less than the longest row.

    A row is never cut between passes. Training on pairs takes both sides in one pass.""",
    example="""
    - role actor: policy { model = tiny, pool = main, micro_tokens = 64, optimizer { lr = 1e-5 } }
    + role actor: policy { model = tiny, pool = main, micro_tokens = 96, optimizer { lr = 1e-5 } }""",
    context=REINFORCED,
)


class _Row(NamedTuple):
    tokens: int
    data: str
    generator: str | None
    value: Value
    sides: int  # those that one pass must hold together
    own_limit: syntax.Expr | None  # the `max_new_tokens` of its `generate`
    environment: str | None


def check_lengths(context: Context, graph: Graph) -> None:
    rows: dict[str, list[_Row]] = {}
    for call in graph.calls.values():
        if isinstance(call, Generate | Infer | Train | Score) and context.model_name(call.role):
            id = call.id if isinstance(call, Generate) else call.samples if isinstance(call, Score) else call.rows
            rows.setdefault(call.role, []).append(_row(graph, id, call))
    readers: dict[tuple[_Row, int], list[str]] = {}
    for role, read in rows.items():
        longest, limit = max(read, key=lambda row: row.tokens), _context_of(context, role)
        if limit and longest.tokens > limit:
            same = next((key for key in readers if (key[0].tokens, key[1]) == (longest.tokens, limit)), None)
            context.unsized.add(role)
            readers.setdefault(same or (longest, limit), []).append(role)
        else:
            _check_budgets(context, role, max(read, key=lambda row: row.tokens * row.sides))
    for (row, limit), roles in readers.items():
        _report_context(context, row, limit, roles)


def _row(graph: Graph, id: str, call: Call) -> _Row:
    sampling, value = sampling_of(graph.calls, id), graph.result(id).value
    data = data_of(graph.calls, id)
    sides = as_passed(graph.calls, id, call)[1] if isinstance(call, Train) else 1
    own_limit = graph.at(sampling.id, "max_new_tokens") if sampling else None
    generator, environment = (sampling.role, sampling.environment) if sampling else (None, None)
    return _Row(value.prompt_tokens + value.new_tokens, data, generator, value, sides, own_limit, environment)


def _context_of(context: Context, role: str) -> int | None:
    name = context.model_name(role) or ""
    if name in context.models:
        return context.models[name].shape.context
    return context.spec.models[name].context if name in context.spec.models else None


def _factors(context: Context, row: _Row) -> tuple[str, list[Label]]:
    if row.environment:
        key, together = f"{row.environment}.max_tokens", f", and {row.sides} stay together" * (row.sides > 1)
        return f"an episode has up to {row.tokens:,} (`{key}`){together}", context.spec.mark(key)
    marks, prompt = (
        context.spec.mark(f"{row.data}.max_tokens"),
        f"{row.value.prompt_tokens:,} (`{row.data}.max_tokens`)",
    )
    if row.generator is None:
        return f"2 sides x {prompt} = {2 * row.tokens:,}" if row.sides > 1 else f"a row has up to {prompt}", marks
    key = "max_new_tokens" if row.own_limit else f"{row.generator}.max_new_tokens"
    note = f"{prompt} + {row.value.new_tokens:,} (`{key}`) = {row.tokens:,}"
    note += f", and {row.sides} such rows stay together" * (row.sides > 1)
    return note, context.spec.mark(row.own_limit or key) + marks


def _report_context(context: Context, row: _Row, limit: int, roles: list[str]) -> None:
    spec, models = context.spec, list(dict.fromkeys(map(context.model_name, roles)))
    note, marks = _factors(context, row._replace(sides=1))
    for model in models:
        marks += spec.mark(f"{model}.{'context' if spec.written(f'{model}.context') else 'source'}", f"holds {limit:,}")
    key, most = f"{row.data}.max_tokens", limit - row.value.new_tokens
    if row.environment:
        key, most = f"{row.environment}.max_tokens", limit
    elif row.generator and row.value.prompt_tokens < limit:
        key, most = (
            "max_new_tokens" if row.own_limit else f"{row.generator}.max_new_tokens",
            limit - row.value.prompt_tokens,
        )
    context.report(
        PAST_CONTEXT(
            f"rows of up to {row.tokens:,} tokens do not fit the context of {limit:,} in {listing(models)}",
            marks,
            notes=[note, f"they are read by {listing(roles)}"],
            help=f"set `{key}` to at most {most:,}" if most > 0 else "shorten both the prompts and the completions",
            fix=set_keys(spec, {key: most}) if most > 0 and "." in key else None,
        )
    )


def _check_budgets(context: Context, role: str, row: _Row) -> None:
    spec, tokens = context.spec, row.tokens * row.sides
    for key in ("micro_tokens", "cache_tokens"):
        budget = getattr(spec.roles[role], key, None)
        if budget and budget < tokens:
            context.unsized.add(role)
            note, marks = _factors(context, row)
            unit = "row" if row.sides == 1 else "pair" if row.value.type == "pairs" else "group"
            context.report(
                SMALL_BUDGET(
                    f"`{role}` has {key} = {budget:,}, and one {unit} can have {tokens:,} tokens",
                    spec.mark(f"{role}.{key}"),
                    marks,
                    notes=[note],
                    help=f"set it to at least {tokens:,}, or leave it to the compiler",
                    fix=set_keys(spec, {f"{role}.{key}": tokens}),
                )
            )
