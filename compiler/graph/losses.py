"""Checks a loss against the role that it trains and the rows that it trains on."""

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED, SUPERVISED
from distrl.compiler.graph.arguments import BAD_ARGUMENT, Arguments
from distrl.compiler.graph.lineage import require_same_rows
from distrl.compiler.graph.values import Graph, Result, Term
from distrl.compiler.plan.calls import Generate
from distrl.compiler.plan.graph import sampling_of
from distrl.compiler.plan.losses import TRAITS, keep_of
from distrl.compiler.user_code import check_call
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.source import Span
from distrl.dsl.spec import Spec
from distrl.dsl.wording import shortened

WRONG_LOSS = Check(
    "wrong-loss",
    "error",
    """A loss does not suit the role that it trains, or the rows.

    A critic learns from `value_loss`, whose advantages come from `gae`; every other built-in loss trains a policy.
    `dpo` needs pairs, as does a custom loss with `per = pair`.""",
    example="""
    - pipeline { actor.train(chats, loss = dpo(actor.log_probs(chats))) }
    + pipeline { actor.train(chats, loss = cross_entropy()) }""",
    context=SUPERVISED,
)
GREEDY_SAMPLES = Check(
    "greedy-samples",
    "error",
    """Samples taken at temperature 0 feed `ppo_clip`, `gspo` or `cispo`.

    These losses compare probabilities at the sampling temperature, and greedy decoding has none.""",
    example="""
      pipeline {
    -   samples = rollout.generate(questions, temperature = 0)
    +   samples = rollout.generate(questions, temperature = 0.7)
        actor.train(samples, loss = ppo_clip(reinforce(judge.score(samples))))
        rollout.sync(actor)
      }""",
    context=REINFORCED,
)


def check_loss(arguments: Arguments, rows: Result) -> None:
    context, terms = arguments.context, arguments["loss"].terms
    for term in terms:
        with context.attempt():
            _check_term(arguments, rows, term)
    if "average" in arguments.place.arguments:
        average, where = arguments["average"], arguments.mark("average")
        if average == "limit" and rows.value.type != "samples":
            message = f"`average = limit` divides by a generator's token limit, and these rows are {rows.value.type}"
            context.report(BAD_ARGUMENT(message, where, help="write `tokens` or `rows`"))
        elif average != "rows" and all(TRAITS[term.kind].row_mean for term, _ in terms):
            message = f"`average = {average}` has no effect on `{terms[0].term.kind}`, which is a mean over rows"
            context.report(BAD_ARGUMENT(message, where, help="remove it"))
    weighable = rows.value.type == "samples" and context.kind(arguments.role) == "policy"
    weighted = weighable and any(TRAITS[term.kind].weighted != "none" for term, _ in terms)
    if "cap" in arguments.place.arguments and arguments["cap"] and not weighted:
        message = "`cap` has no effect here: only `ppo_clip`, `gspo` and a policy's custom loss on samples are weighted"
        context.report(BAD_ARGUMENT(message, arguments.mark("cap"), help="remove it"))


def temperature_marks(spec: Spec, graph: Graph, sampling: Generate) -> list[Label]:
    return spec.mark(graph.at(sampling.id, "temperature") or f"{sampling.role}.temperature", "greedy")


def _check_term(arguments: Arguments, rows: Result, written: Term) -> None:
    context, graph, role = arguments.context, arguments.graph, arguments.role
    (term, span), rows_span = written, arguments.span("rows")
    kind = "critic" if context.kind(role) == "critic" else "policy"  # a reference measures a policy's losses
    traits = TRAITS[term.kind]
    if kind not in traits.trains:
        message = f"`{term.kind}` trains a {traits.trains[0]}, and `{role}` is a {kind}"
        help = "a critic learns from `value_loss(gae(..))`" if kind == "critic" else "train the critic with it"
        raise Refusal(WRONG_LOSS(message, span, Label(context.spec.span(role), f"a {kind}"), help=help))
    subject = "a critic" if kind == "critic" else f"`{term.kind}`"
    suits = TRAITS["value_loss" if kind == "critic" else term.kind].rows
    if rows.value.type not in suits:
        message = f"{subject} trains on {' or '.join(suits)}, and these rows are {rows.value.type}"
        advice = "pairs are trained with `dpo`" if rows.value.type == "pairs" else None
        raise Refusal(WRONG_LOSS(message, span, Label(rows_span, rows.value.type), help=advice))
    if term.per != "row" and rows.value.type != (needed := "pairs" if term.per == "pair" else "samples"):
        message = f"`per = {term.per}` needs {needed}, and these rows are {rows.value.type}"
        raise Refusal(WRONG_LOSS(message, span, Label(rows_span, rows.value.type)))
    for source in filter(None, (*term.inputs.values(), term.where)):
        require_same_rows(graph, rows, rows_span, graph.result(source), span)
    estimator = graph.calls.get(term.inputs.get("advantages", ""))
    if term.kind == "value_loss" and estimator and (kind_used := getattr(estimator, "kind", None)) != "gae":
        made = f"`{kind_used}`" if kind_used else f"`{shortened(graph.places[estimator.id].span.text)}`"
        message = f"`value_loss` needs the returns that `gae` computes, and these advantages come from {made}"
        origin = Label(graph.places[estimator.id].span, "has no returns")
        raise Refusal(WRONG_LOSS(message, span, origin, help=f"use `gae(rewards, {role}.values(samples))`"))
    sampling = sampling_of(graph.calls, rows.id)
    if traits.policy_gradient and sampling and sampling.temperature == 0:
        message = f"`{term.kind}` cannot train on samples taken at temperature 0"
        marks = temperature_marks(context.spec, graph, sampling)
        raise Refusal(GREEDY_SAMPLES(message, span, marks, help="sample at a temperature above 0"))
    if sampling and (keep := keep_of(term)):
        _check_cuts(context, graph, sampling, keep[0], span)
    if term.function and (module := context.symbols.get(term.function)):
        offered = ("values",) if kind == "critic" else ("log_probs", "entropy")
        if taken := [name for name in offered if name in term.inputs or name in term.settings]:
            message = f"`{taken[0]}` is the name under which a custom loss gets `{role}`'s own output"
            raise Refusal(BAD_ARGUMENT(message, span, help="pass this value under another name"))
        if signature := module.signature(term.function.name):
            sampled: tuple[str, ...] = (
                ("sampled_log_probs",) if rows.value.type == "samples" and kind == "policy" else ()
            )
            sampled += ("age",) if sampled else ()  # whether they are streamed shows only at the pipeline's end
            old = ("old_log_probs",) if kind == "policy" else ()
            own = [name for name in (*offered, *sampled, *old) if name in signature.keywords]
            check_call(
                term.function.name, signature, 0, dict.fromkeys([*own, *term.inputs, *term.settings], span), span
            )


def _check_cuts(context: Context, graph: Graph, sampling: Generate, least: float, span: Span) -> None:
    """A cut lowers every weight to the mass that it leaves, even where the sampler is the policy itself."""
    role = context.spec.roles[sampling.role]
    top_k = getattr(role, "top_k", 0) if sampling.top_k is None else sampling.top_k
    if least and (top_k or (sampling.top_p or getattr(role, "top_p", 1)) <= least):
        key = "top_k" if top_k else "top_p"
        marks = context.spec.mark(graph.at(sampling.id, key) or f"{sampling.role}.{key}")
        message = f"`keep` would leave out tokens only because `{key}` cuts the sampler's distribution"
        raise Refusal(BAD_ARGUMENT(message, span, marks, help=f"remove `{key}`, or make the lower bound 0"))
