"""`generate` with an environment, and that environment's `score`."""

import ast
from dataclasses import replace
from typing import Any

from distrl.compiler.examples import AGENTIC, GAME
from distrl.compiler.graph.arguments import BAD_ARGUMENT, Arguments
from distrl.compiler.graph.values import Result
from distrl.compiler.plan.calls import Value
from distrl.compiler.plan.conventions import STEPS
from distrl.compiler.plan.graph import data_of, sampling_of
from distrl.compiler.plan.roles import Symbol
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.schema.roles import Environment
from distrl.dsl.wording import listing, with_article

SHORT_EPISODE = Check(
    "short-episode",
    "error",
    """An environment's `max_tokens` has no room for the longest prompt and one turn.

    Episodes are rendered from their rows' messages, so their data cannot be truncated either.""",
    example="""
    - role game: environment { class = "game.py:Guess", max_turns = 4, max_tokens = 48 }
    + role game: environment { class = "game.py:Guess", max_turns = 4, max_tokens = 128 }""",
    context=AGENTIC,
    files=GAME,
)
NOTHING_TO_SCORE = Check(
    "nothing-to-score",
    "error",
    """An environment is asked for rewards that it does not have.

    It scores only its own episodes, through a class's `step` or `get_reward`, an agent's result or verl's tools.""",
    example="""
      pipeline {
    -   samples = rollout.generate(questions, n = 4)
    +   samples = rollout.generate(questions, n = 4, environment = game)
        actor.train(samples, loss = ppo_clip(grpo(game.score(samples))))
        rollout.sync(actor)
      }""",
    context=AGENTIC,
    files=GAME,
)


def episode_fields(arguments: Arguments, samples: Value) -> tuple[Value, dict[str, Any]]:
    """The call's result, and its further fields. Only a segment's first token is sure not to be sampled."""
    context, name = arguments.context, arguments["environment"].name
    if (block := context.spec.roles.get(name)) is None:
        raise Refusal
    if not isinstance(block, Environment):
        environments = [other for other in context.spec.roles if context.kind(other) == "environment"]
        help = f"name {listing(environments, 'or')}" if environments else "declare one: `role NAME: environment { .. }`"
        message = f"`{name}` is {with_article(context.kind(name))}, and no environment"
        raise Refusal(BAD_ARGUMENT(message, arguments.span("environment"), help=help))
    _check_room(arguments, name, block, samples)
    fields = {"environment": name, "turn_tokens": samples.new_tokens}
    return replace(samples, prompt_tokens=1, new_tokens=block.max_tokens - 1, episodes=True), fields


def rewards_in(arguments: Arguments, samples: Result) -> Value:
    context, graph, name = arguments.context, arguments.graph, arguments.role
    block, sampling = context.spec.roles[name], sampling_of(graph.calls, samples.id)
    assert isinstance(block, Environment)
    assert sampling is not None
    if sampling.environment != name:
        played = f"are played in `{sampling.environment}`" if sampling.environment else "have no environment"
        origin = Label(graph.places[sampling.id].span, "sampled here")
        message, help = f"`{name}` scores its own episodes, and these samples {played}", f"write `environment = {name}`"
        raise Refusal(NOTHING_TO_SCORE(message, arguments.span("samples"), origin, help=help))

    def may_have(symbol: Symbol, *methods: str) -> bool:
        module = context.symbols.get(symbol)
        return module is None or not all(map(module.members(symbol.name).lacks, methods))

    def may_be_class(symbol: Symbol) -> bool:
        module = context.symbols.get(symbol)
        return module is None or not isinstance(
            module.definitions.get(symbol.name), ast.FunctionDef | ast.AsyncFunctionDef
        )

    own = Symbol(*block.environment_class) if block.environment_class else None
    by_turn = (own and may_have(own, *STEPS)) or any(may_be_class(Symbol(*tool)) for tool in block.tools)
    if not (by_turn or block.agent or (own and may_have(own, "get_reward"))):
        cause = f"`{own.name}` has neither `step` nor `get_reward`" if own else "it has only tools"
        help = "score its episodes with a `reward` role"
        message = f"`{name}` gives no rewards: {cause}"
        raise Refusal(NOTHING_TO_SCORE(message, arguments.node.span, context.spec.span(name), help=help))
    return samples.describing("rewards", "both" if by_turn else "row")


def _check_room(arguments: Arguments, name: str, block: Environment, samples: Value) -> None:
    context, spec = arguments.context, arguments.context.spec
    data = data_of(arguments.graph.calls, arguments["prompts"].id)
    if spec.data[data].overlong.startswith("truncate"):
        message = f"`{data}` cuts its prompts, and `{name}` would render them whole"
        marks = spec.mark(f"{data}.overlong"), arguments.span("environment")
        context.report(SHORT_EPISODE(message, *marks, help="write `overlong = drop`"))
    if (least := samples.prompt_tokens + samples.new_tokens) > block.max_tokens and spec.doubtful.isdisjoint(
        (name, data)
    ):
        turn = arguments.place.arguments.get("max_new_tokens") or f"{arguments.role}.max_new_tokens"
        context.report(
            SHORT_EPISODE(
                f"`{name}` has max_tokens = {block.max_tokens:,}, and a prompt with its first turn can have {least:,}",
                *(spec.mark(key) for key in (f"{name}.max_tokens", f"{data}.max_tokens", turn)),
                notes=[f"{samples.prompt_tokens:,} (`{data}.max_tokens`) + {samples.new_tokens:,} (`max_new_tokens`)"],
                help="raise `max_tokens`, with room for the tools, the results and the later turns too",
            )
        )
