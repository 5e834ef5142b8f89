"""The methods of roles that hold a model or a reward."""

from dataclasses import replace

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED, SUPERVISED
from distrl.compiler.graph.arguments import Arguments
from distrl.compiler.graph.losses import check_loss
from distrl.compiler.graph.signatures import METHODS, Builtin
from distrl.compiler.graph.values import Declaration, Graph, Operand, Result, described
from distrl.compiler.plan.calls import Generate, Infer, Score, Sync, Train, Value
from distrl.compiler.plan.graph import data_of, sampling_of
from distrl.compiler.plan.roles import Symbol
from distrl.compiler.words import counted, did_you_mean, listed
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.schema.roles import Generator, Worker
from distrl.dsl.wording import listing

WRONG_METHOD = Check(
    "wrong-method",
    "error",
    """A role is asked for a method that its kind does not have.

    A policy has `train` and `log_probs`, a critic `train` and `values`, a reference `log_probs`, a generator `generate`
    and `sync`, and a reward `score`. A worker has the methods that its `method` blocks declare.""",
    example="""
      pipeline {
    -   samples = actor.generate(questions, n = 4)
    +   samples = rollout.generate(questions, n = 4)
        actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
        rollout.sync(actor)
      }""",
    context=REINFORCED,
)
TOO_MANY_UPDATES = Check(
    "too-many-updates",
    "error",
    "`updates` cuts the rows into more mini-batches than there are rows. A pair counts as one row.",
    example="""
      data chats: examples { path = "chats.jsonl", batch = 16, max_tokens = 64 }
    - pipeline { actor.train(chats, loss = cross_entropy(), updates = 32) }
    + pipeline { actor.train(chats, loss = cross_entropy(), updates = 4) }""",
    context=SUPERVISED,
)
BAD_SYNC = Check(
    "bad-sync",
    "error",
    """A generator syncs from something that is not one policy, or has a lagged sync beside another.

    It starts with the weights of its policy, and a lag says which weights it holds in every step.""",
    example="""
      pipeline {
        samples = rollout.generate(questions, n = 4)
        actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
    -   rollout.sync(judge)
    +   rollout.sync(actor)
      }""",
    context=REINFORCED,
)


def method_of(context: Context, node: syntax.Call, role: syntax.Name, receiver: Operand) -> Builtin | None:
    """None for a worker's own method."""
    spec, name = context.spec, node.function.name
    if not isinstance(receiver, Declaration):
        declared = spec.declared.get(role.name)
        what = f"declared as `{declared.keyword}`" if declared else described(receiver)
        raise Refusal(WRONG_METHOD(f"only roles have methods, and `{role.name}` is {what}", role.span))
    if role.name not in spec.roles:
        raise Refusal
    block, kind = spec.roles[role.name], context.kind(role.name)
    own = list(block.method) if isinstance(block, Worker) else [key for key in METHODS if kind in METHODS[key].kinds]
    if name in own:
        return None if isinstance(block, Worker) else METHODS[name]
    if isinstance(block, Worker) and (module := context.symbols.get(Symbol(*block.worker_class))):
        members = module.members(block.worker_class.name)
        if any(map(members.lacks, own)) and not members.lacks(name):
            raise Refusal  # the mistake is the name of a `method` block, which is reported there
    advice = did_you_mean(name, own, node.function.span, f"it has {listing(own)}")
    if isinstance(block, Worker) and "fix" not in advice:
        advice = {"help": f"declare it in the role: `method {name} {{ dispatch = split }}`"}
    elif name in METHODS:
        able = [other for other in spec.roles if context.kind(other) in METHODS[name].kinds]
        such = f", such as {listing(able, 'or', 3)}" if able else ""
        advice = {"help": f"`{name}` is a method of a {listed(METHODS[name].kinds, 'or')}{such}"}
    raise Refusal(
        WRONG_METHOD(
            f"`{role.name}` is a {kind}, which has no method `{name}`",
            node.function.span,
            Label(spec.span(role.name), f"has {listing(own) or 'no method'}"),
            **advice,
        )
    )


def lower_method(arguments: Arguments) -> Operand:
    graph, role, method, place = arguments.graph, arguments.role, arguments.builtin.name, arguments.place
    if method == "sync":
        _sync(arguments)
        return None
    name, rows = f"{role}.{method}", arguments[arguments.builtin.parameters[0].name]
    if method == "generate":
        id = _generate(arguments, rows)
    elif method == "train":
        id = _train(arguments, rows)
    elif method == "score":
        id = graph.add(Score, name, place, rows.describing("rewards"), role=role, samples=rows.id)
    elif method == "values":
        id = graph.add(Infer, name, place, rows.describing("values"), role=role, rows=rows.id)
    else:
        value, temperature = rows.describing("log_probs"), _temperature(graph, rows)
        id = graph.add(Infer, name, place, value, role=role, rows=rows.id, temperature=temperature)
    return graph.result(id)


def row_factors(context: Context, graph: Graph, rows: str) -> tuple[str, list[Label]]:
    """How the count of these rows comes about, and the places of its factors."""
    sampling = sampling_of(graph.calls, rows)
    drawn = graph.result(sampling.prompts if sampling else rows)
    batch, data = drawn.value.rows or 0, data_of(graph.calls, rows)
    labels = context.spec.mark(f"{data}.batch", counted(batch, drawn.value.type[:-1]))
    if sampling is None:
        return f"`{data}` has batch = {batch:,}", labels
    if n := graph.at(sampling.id, "n"):
        labels += context.spec.mark(n, f"{sampling.n:,} for each prompt")
    total = counted(batch * sampling.n, "row")
    return f"{counted(batch, 'prompt')} (`{data}.batch`) x {sampling.n:,} (`n`) = {total}", labels


def _temperature(graph: Graph, rows: Result) -> float:
    sampling = sampling_of(graph.calls, rows.id)
    return sampling.temperature if sampling and sampling.temperature else 1.0


def _generate(arguments: Arguments, prompts: Result) -> str:
    role, n, temperature = arguments.context.spec.roles[arguments.role], arguments["n"], arguments["temperature"]
    assert isinstance(role, Generator)
    rows = prompts.value.rows and prompts.value.rows * n
    return arguments.graph.add(
        Generate,
        f"{arguments.role}.generate",
        arguments.place,
        replace(prompts.describing("samples"), lineage=None, rows=rows, group=n, new_tokens=role.max_new_tokens),
        role=arguments.role,
        prompts=prompts.id,
        n=n,
        temperature=role.temperature if temperature is None else temperature,
    )


def check_updates(arguments: Arguments) -> None:
    """Also for a call whose other arguments were refused."""
    if not arguments.values.keys() >= {"rows", "updates"}:
        return
    context, graph, rows, updates = arguments.context, arguments.graph, arguments["rows"], arguments["updates"]
    if rows.value.rows and updates > rows.value.rows:
        note, labels = row_factors(context, graph, rows.id)
        context.report(
            TOO_MANY_UPDATES(
                f"{updates:,} updates need a row each, and `{arguments.role}` gets {counted(rows.value.rows, 'row')}",
                arguments.mark("updates", f"{updates:,} mini-batches"),
                labels,
                notes=[note],
                help=f"`updates` counts mini-batches, not the rows in one; the most here is {rows.value.rows:,}",
            )
        )


def _train(arguments: Arguments, rows: Result) -> str:
    context, graph = arguments.context, arguments.graph
    errors = context.error_count
    check_loss(arguments, rows)
    check_updates(arguments)
    if context.error_count > errors:
        raise Refusal
    return graph.add(
        Train,
        f"{arguments.role}.train",
        arguments.place,
        Value(type="metrics"),
        role=arguments.role,
        rows=rows.id,
        loss=tuple(term.term for term in arguments["loss"].terms),
        temperature=_temperature(graph, rows) if context.kind(arguments.role) == "policy" else 1.0,
        **arguments.settings,
    )


def _sync(arguments: Arguments) -> None:
    context, graph, role, source = arguments.context, arguments.graph, arguments.role, arguments["policy"].name
    if source not in context.spec.roles:
        raise Refusal
    if context.kind(source) != "policy":
        message = f"`{role}` can sync only from a policy, and `{source}` is a {context.kind(source)}"
        policies = [name for name in context.spec.roles if context.kind(name) == "policy"]
        help = f"sync from {listing(policies, 'or')}" if policies else "a generator that never syncs keeps its weights"
        raise Refusal(BAD_SYNC(message, arguments.span("policy"), context.spec.span(source), help=help))
    for other in graph.calls.values():
        if isinstance(other, Sync) and other.role == role:
            places = arguments.node.span, Label(graph.places[other.id].span, "the other sync")
            if other.source != source:
                message = f"`{role}` syncs from two policies, `{other.source}` and `{source}`"
                raise Refusal(BAD_SYNC(message, *places, help="give each policy a generator of its own"))
            if arguments["lag"] or graph.lags[other.id]:
                message = f"`{role}` has a sync with a lag, so it can have no other"
                raise Refusal(BAD_SYNC(message, *places, help="keep one, or use a second generator"))
    graph.lags[graph.add(Sync, f"{role}.sync", arguments.place, role=role, source=source)] = arguments["lag"]
