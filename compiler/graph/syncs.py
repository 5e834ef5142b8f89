"""`sync`, by which a generator or a reference takes a policy's weights."""

from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.arguments import BAD_ARGUMENT, Arguments
from distrl.compiler.plan.calls import Sync
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.wording import listing

BAD_SYNC = Check(
    "bad-sync",
    "error",
    """A generator or a reference syncs from something that is not one policy, or has a lagged sync beside another.

    A generator starts with the weights of its policy, and a lag says which weights it holds in every step.""",
    example="""
      pipeline {
        samples = rollout.generate(questions, n = 4)
        actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
    -   rollout.sync(judge)
    +   rollout.sync(actor)
      }""",
    context=REINFORCED,
)
BAD_STREAM = Check(
    "bad-stream",
    "error",
    """A sync has `stream = true` where batches cannot be started ahead of their steps.

    It needs a `lag`, must stand outside any block, and its generator's training prompts must be a data block's own.""",
    example="""
      pipeline {
        samples = rollout.generate(questions, n = 4)
        actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
    -   rollout.sync(actor, stream = true)
    +   rollout.sync(actor, lag = 2, stream = true)
      }""",
    context=REINFORCED,
)


def lower_sync(arguments: Arguments) -> None:
    context, graph, role, source = arguments.context, arguments.graph, arguments.role, arguments["policy"].name
    if source not in context.spec.roles:
        raise Refusal
    if context.kind(source) != "policy":
        message = f"`{role}` can sync only from a policy, and `{source}` is a {context.kind(source)}"
        policies = [name for name in context.spec.roles if context.kind(name) == "policy"]
        help = f"sync from {listing(policies, 'or')}" if policies else "a generator that never syncs keeps its weights"
        raise Refusal(BAD_SYNC(message, arguments.span("policy"), context.spec.span(source), help=help))
    is_reference = context.kind(role) == "reference"
    if arguments["lag"] and is_reference:
        help = f"sync it less often: `every 10 {{ {role}.sync({source}) }}`"
        raise Refusal(BAD_ARGUMENT(f"`{role}` is a reference, which takes no `lag`", arguments.mark("lag"), help=help))
    if arguments["stream"]:
        _check_stream(arguments, is_reference)
    if "mix" in arguments.place.arguments and not is_reference:
        message = f"`{role}` is a generator, which takes its policy's weights whole"
        raise Refusal(BAD_ARGUMENT(message, arguments.mark("mix"), help="only a reference follows as a moving average"))
    for other in graph.calls.values():
        if isinstance(other, Sync) and other.role == role:
            places = arguments.node.span, Label(graph.places[other.id].span, "the other sync")
            if other.source != source:
                message = f"`{role}` syncs from two policies, `{other.source}` and `{source}`"
                raise Refusal(BAD_SYNC(message, *places, help=f"give each policy a {context.kind(role)} of its own"))
            if arguments["lag"] or graph.lags[other.id]:
                message = f"`{role}` has a sync with a lag, so it can have no other"
                raise Refusal(BAD_SYNC(message, *places, help="keep one, or use a second generator"))
    fields = {"role": role, "source": source, "mix": arguments["mix"], "schedules": arguments.schedules}
    id = graph.add(Sync, f"{role}.sync", arguments.place, stream=arguments["stream"], **fields)
    graph.lags[id] = arguments["lag"]


def _check_stream(arguments: Arguments, is_reference: bool) -> None:
    if is_reference:
        message, help = f"`{arguments.role}` is a reference, and only a generator streams", "remove `stream`"
    elif not arguments["lag"]:
        message, help = "a stream needs a `lag` of at least 1: the most steps that a token may be old", "add `lag = 2`"
    elif arguments.graph.guards:
        message, help = "a stream takes weights in every step, which bounds its tokens' age", "move it out of its block"
    else:
        return
    raise Refusal(BAD_STREAM(message, arguments.mark("stream"), help=help))
