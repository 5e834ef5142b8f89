"""What streams and episodes need of the whole pipeline."""

from distrl.compiler.context import Context
from distrl.compiler.graph.arguments import BAD_ARGUMENT
from distrl.compiler.graph.syncs import BAD_STREAM
from distrl.compiler.graph.values import Graph
from distrl.compiler.lower.guards import covers
from distrl.compiler.lower.syncs import training_generations
from distrl.compiler.plan.calls import Draw, Filter, Generate, Sync, Train
from distrl.compiler.plan.graph import inputs_of, sampling_of
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import EnvironmentRole
from distrl.dsl.checks import CONFLICTING_KEYS
from distrl.dsl.diagnostic import Label


def check_streams(context: Context, graph: Graph) -> None:
    calls, streamed = list(graph.calls.values()), set()
    for sync in (call for call in calls if isinstance(call, Sync) and call.stream):
        stream = Label(graph.places[sync.id].span, "starts batches ahead of their steps")
        places = training_generations(calls, sync.role)
        if not places and graph.complete:
            message = f"nothing trains on the samples of `{sync.role}`, so it has nothing to stream"
            context.report(BAD_STREAM(message, stream.span, help="remove `stream`"))
        for call in (it for at in places if isinstance(it := calls[at], Generate)):
            streamed.add(call.id)
            if fault := _fault(graph, call):
                context.report(BAD_STREAM(fault[0], graph.places[call.id].span, stream, help=fault[1]))
    for train in (call for call in calls if isinstance(call, Train) and graph.complete):
        if (sampling := sampling_of(graph.calls, train.rows)) and sampling.id not in streamed:
            _refuse_ages(context, graph, train)


def check_concurrency(context: Context, plan: Plan) -> None:
    """After `auto`."""
    for call in plan.calls:
        if isinstance(call, Generate) and call.role in plan.model_roles:
            role, dp = plan.roles.get(call.environment or ""), plan.model_roles[call.role].parallel.dp
            if isinstance(role, EnvironmentRole) and role.concurrency and role.concurrency < dp:
                message = (
                    f"`concurrency` is {role.concurrency:,}, and each of the {dp:,} replicas of `{call.role}` needs one"
                )
                marks = (context.spec.mark(key) for key in (f"{call.environment}.concurrency", f"{call.role}.pool"))
                context.report(CONFLICTING_KEYS(message, *marks, help="raise it, or give the generator fewer replicas"))


def _fault(graph: Graph, call: Generate) -> tuple[str, str] | None:
    calls = graph.calls.values()
    if not isinstance(graph.calls[call.prompts], Draw):
        return "a step of your own chooses these prompts, so they are not known ahead", "use `lag` without `stream`"
    if not any(isinstance(it, Filter) and it.refill and call.prompts in it.redo for it in calls):
        return None
    start = "a refill takes a later step's batch"
    if call.schedules:
        return f"{start}, which was sampled with that step's `{next(iter(call.schedules))}`", "give it a fixed number"
    if not all(covers(call.guards, it.guards) for it in calls if call.prompts in inputs_of(it)):
        return f"{start}, and these prompts are also drawn in steps that do not sample", "declare other data for those"
    if sum(isinstance(it, Generate) and it.prompts == call.prompts for it in calls) > 1 and not any(
        isinstance(it, Filter) and it.refill and call.id in it.redo for it in calls
    ):
        return f"{start} of these prompts, which this call then skips", "declare other data for it"
    return None


def _refuse_ages(context: Context, graph: Graph, train: Train) -> None:
    for term in train.loss:
        module = context.symbols.get(term.function) if term.function else None
        signature = module.signature(term.function.name) if module and term.function else None
        if signature and "age" in signature.required and "age" not in (*term.inputs, *term.settings):
            message = "a custom loss names `age`, which only streamed samples have"
            help = "add `stream = true` to the sync, or give the parameter a default"
            context.report(BAD_ARGUMENT(message, graph.places[train.id].span, help=help))
