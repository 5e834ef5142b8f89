"""A data block's sources and templates against the calls that read it."""

from itertools import product

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.values import Graph
from distrl.compiler.plan.calls import Draw, Generate, Score, Train
from distrl.compiler.plan.graph import data_of
from distrl.dsl.checks import CONFLICTING_KEYS
from distrl.dsl.diagnostic import Check
from distrl.dsl.schema.blocks import Data
from distrl.dsl.wording import listing

SOURCE_REWARDS = Check(
    "source-rewards",
    "error",
    "A source's `rewards` name a role that never scores its data, or a role that does is in no source's `rewards`.",
    example="""
      data questions: prompts {
        batch = 16, max_tokens = 64
    -   source sums { path = "sums.jsonl", rewards = [actor] }
    +   source sums { path = "sums.jsonl", rewards = [judge] }
      }""",
    context=REINFORCED,
)


def check_sources(context: Context, graph: Graph) -> None:
    _check_held_out_templates(context, graph)
    spec, calls = context.spec, graph.calls.values()
    for name, block in spec.data.items():
        scorings = [it for it in calls if isinstance(it, Score) and data_of(graph.calls, it.samples) == name]
        roles = {call.role: call for call in scorings if context.kind(call.role) == "reward"}
        is_read = any(getattr(call, "data", None) == name for call in calls)
        strays = [(each, it) for each, source in block.source.items() for it in source.rewards or () if it not in roles]
        for each, role in strays if is_read else ():
            help = f"`{name}` is scored by {listing(roles)}" if roles else f"nothing scores `{name}`"
            marks = spec.mark(f"{name}.source.{each}.rewards")
            context.report(SOURCE_REWARDS(f"`{role}` is no reward that scores `{name}`", marks, help=help))
        for role, call in roles.items() if block.source and not strays else ():
            if all(source.rewards and role not in source.rewards for source in block.source.values()):
                message, help = f"no source of `{name}` has `{role}` among its `rewards`", "add it to one"
                context.report(SOURCE_REWARDS(message, graph.places[call.id].span, spec.span(name), help=help))
        for played in calls if block.chat_template else ():
            if isinstance(played, Generate) and played.environment and data_of(graph.calls, played.id) == name:
                message = "an episode's turns are written with the model's chat template, and not with its data's"
                marks = spec.mark(f"{name}.chat_template")
                context.report(
                    CONFLICTING_KEYS(message, marks, graph.places[played.id].span, help="move it to the model")
                )


def _check_held_out_templates(context: Context, graph: Graph) -> None:
    """A figure would otherwise be of a format that the model is neither trained nor exported with."""
    spec, calls = context.spec, graph.calls.values()
    trained = dict.fromkeys(data_of(graph.calls, call.rows) for call in calls if isinstance(call, Train))
    held_out = dict.fromkeys(call.data for call in calls if isinstance(call, Draw) and call.data not in trained)
    for name, other in product(held_out, trained):
        own, theirs = spec.data[name], spec.data[other]
        if lacking := sorted(_chat_keys(theirs) - _chat_keys(own)):
            message = f"`{other}` is trained on with its own `{lacking[0]}`, which `{name}` does not set"
            marks, help = spec.mark(f"{other}.{lacking[0]}"), f"move it to the model, or set it in `{name}` too"
            context.report(CONFLICTING_KEYS(message, marks, spec.span(name), help=help))


def _chat_keys(block: Data) -> set[str]:
    each = [set(source.chat_template_kwargs) for source in block.source.values()] or [set()]
    variables = set(block.chat_template_kwargs) | set.intersection(*each)
    return {f"chat_template_kwargs.{it}" for it in variables} | ({"chat_template"} if block.chat_template else set())
