"""The methods of roles that hold a model or a reward."""

from dataclasses import replace
from typing import Any

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED, SUPERVISED
from distrl.compiler.graph.arguments import BAD_ARGUMENT, Arguments
from distrl.compiler.graph.episodes import episode_fields, rewards_in
from distrl.compiler.graph.evaluation import lower_loss
from distrl.compiler.graph.judges import verdicts_on
from distrl.compiler.graph.losses import check_loss
from distrl.compiler.graph.signatures import METHODS, Builtin
from distrl.compiler.graph.syncs import lower_sync
from distrl.compiler.graph.values import Declaration, Graph, Operand, Result, described
from distrl.compiler.plan.calls import Generate, Infer, Score, Train, Value
from distrl.compiler.plan.graph import data_of, sampling_of
from distrl.compiler.plan.roles import Symbol
from distrl.compiler.plan.wording import counted
from distrl.compiler.words import did_you_mean, listed
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.schema.roles import Generator, Worker
from distrl.dsl.wording import listing, with_article

WRONG_METHOD = Check(
    "wrong-method",
    "error",
    """A role is asked for a method that its kind does not have.

    A policy has `train`, `loss`, `log_probs` and `entropy`, a critic `train` and `values`, a reference `loss`,
    `log_probs`, `entropy` and `sync`, a generator `generate` and `sync`, and a reward or an environment `score`.
    A worker has the methods that its `method` blocks declare.""",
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
            f"`{role.name}` is {with_article(kind)}, which has no method `{name}`",
            node.function.span,
            Label(spec.span(role.name), f"has {listing(own) or 'no method'}"),
            **advice,
        )
    )


def lower_method(arguments: Arguments) -> Operand:
    graph, role, method, place = arguments.graph, arguments.role, arguments.builtin.name, arguments.place
    if method == "sync":
        lower_sync(arguments)
        return None
    name, rows = f"{role}.{method}", arguments[arguments.builtin.parameters[0].name]
    if method == "generate":
        id = _generate(arguments, rows)
    elif method == "train":
        id = _train(arguments, rows)
    elif method == "loss":
        id = lower_loss(arguments, rows)
    elif method == "score":
        is_own = arguments.context.kind(role) == "environment"
        value = rewards_in(arguments, rows) if is_own else rows.describing("rewards")
        id = graph.add(Score, name, place, value, role=role, samples=rows.id, verdicts=verdicts_on(arguments, rows))
    elif method == "values":
        id = graph.add(Infer, name, place, rows.describing("values"), role=role, rows=rows.id)
    else:
        value = rows.describing("token_values" if method == "entropy" else "log_probs")
        id = graph.add(Infer, name, place, value, role=role, rows=rows.id, **_temperature(graph, rows))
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
    if (kept := graph.result(rows).value.rows) and kept != batch * sampling.n:
        total += f", of which {kept:,} are kept"
    return f"{counted(batch, 'prompt')} (`{data}.batch`) x {sampling.n:,} (`n`) = {total}", labels


def _temperature(graph: Graph, rows: Result) -> dict[str, Any]:
    """The fields of a pass over these rows."""
    sampling = sampling_of(graph.calls, rows.id) if rows.value.type == "samples" else None
    if sampling is None:
        return {"schedules": {}}
    schedules = {name: it for name, it in sampling.schedules.items() if name == "temperature"}
    return {"temperature": sampling.temperature or 1.0, "schedules": schedules}


def _generate(arguments: Arguments, prompts: Result) -> str:
    role, n, temperature = arguments.context.spec.roles[arguments.role], arguments["n"], arguments["temperature"]
    assert isinstance(role, Generator)
    rows, new_tokens = prompts.value.rows and prompts.value.rows * n, arguments["max_new_tokens"] or role.max_new_tokens
    if new_tokens < role.min_new_tokens and "max_new_tokens" in arguments.place.arguments:
        message = f"`max_new_tokens` is {new_tokens}, below the {role.min_new_tokens} of `min_new_tokens`"
        least = arguments.context.spec.mark(f"{arguments.role}.min_new_tokens")
        raise Refusal(BAD_ARGUMENT(message, arguments.mark("max_new_tokens"), least))
    value = replace(prompts.describing("samples"), lineage=None, rows=rows, group=n, new_tokens=new_tokens)
    value, fields = episode_fields(arguments, value) if arguments["environment"] else (value, {})
    return arguments.graph.add(
        Generate,
        f"{arguments.role}.generate",
        arguments.place,
        value,
        role=arguments.role,
        prompts=prompts.id,
        n=n,
        temperature=role.temperature if temperature is None else temperature,
        top_p=arguments["top_p"],
        top_k=arguments["top_k"],
        schedules=arguments.schedules,
        **fields,
    )


def check_updates(arguments: Arguments) -> None:
    """Also for a call whose other arguments were refused."""
    if not arguments.values.keys() >= {"rows", "updates"}:
        return
    context, graph, rows, updates = arguments.context, arguments.graph, arguments["rows"], arguments["updates"]
    loss = arguments.values.get("loss")
    if loss and any(term.per == "group" for term, _ in loss.terms) and rows.value.rows:
        if updates > (groups := rows.value.rows // rows.value.group):
            message = f"with `per = group`, {updates:,} updates need a group each, and there are {groups:,}"
            context.report(TOO_MANY_UPDATES(message, arguments.mark("updates"), help=f"the most here is {groups:,}"))
    elif rows.value.rows and updates > rows.value.rows:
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
    loss, fields = [term.term for term in arguments["loss"].terms], _temperature(graph, rows)
    if context.kind(arguments.role) != "policy":
        loss, fields = [replace(term, reads_old=False) for term in loss], {"schedules": {}}
    if heat := fields["schedules"].get("temperature"):
        fields["schedules"]["sampling_temperature"] = heat
    fields["schedules"] |= arguments.schedules
    return graph.add(
        Train,
        f"{arguments.role}.train",
        arguments.place,
        Value(type="metrics"),
        role=arguments.role,
        rows=rows.id,
        loss=tuple(loss),
        **fields,
        **arguments.settings,
    )
