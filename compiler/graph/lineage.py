"""Values that meet must describe the same rows."""

from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.values import Graph, Result
from distrl.compiler.plan.calls import Filter
from distrl.dsl.diagnostic import Check, Label, Refusal
from distrl.dsl.source import Span
from distrl.dsl.wording import shortened

OTHER_ROWS = Check(
    "other-rows",
    "error",
    """Two values that describe different rows are combined.

    Each `generate` makes new rows, even from the same prompts, and so does a filter. Rewards, log-probs and
    advantages belong to the rows that they were computed from, and would be paired with the wrong ones.""",
    example="""
      pipeline {
        samples = rollout.generate(questions, n = 4)
    -   reward = judge.score(rollout.generate(questions, n = 4))
    +   reward = judge.score(samples)
        actor.train(samples, loss = ppo_clip(grpo(reward)))
        rollout.sync(actor)
      }""",
    context=REINFORCED,
)


def require_same_rows(graph: Graph, first: Result, first_span: Span, second: Result, second_span: Span) -> None:
    if first.rows == second.rows:
        return
    filtered = any(isinstance(graph.calls[side.rows], Filter) for side in (first, second))
    help = "give the rows a name, and compute both from it"
    if filtered:
        help = "compute both from the kept samples; `rewards_of(kept)` gives the rewards that they were kept by"
    elif any(graph.result(side.rows).value.type == "prompts" for side in (first, second)):
        help = "samples have the columns of their prompts too, as in `samples.difficulty`"
    raise Refusal(
        OTHER_ROWS(
            f"the {second.value.type} in `{shortened(second_span.text)}` are of other rows "
            f"than `{shortened(first_span.text)}`",
            Label(second_span, f"describes the rows of {second.rows}"),
            Label(first_span, f"describes the rows of {first.rows}"),
            *(Label(graph.places[side.rows].span, f"this is {side.rows}") for side in (first, second)),
            help=help,
        )
    )
