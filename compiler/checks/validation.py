"""A validation must leave the training as it is."""

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.values import Graph
from distrl.compiler.plan.calls import Draw, Filter
from distrl.compiler.plan.graph import inputs_of, trained_on
from distrl.compiler.plan.guards import steps_with_any
from distrl.dsl.diagnostic import Check, Label

MOVES_TRAINING_DATA = Check(
    "moves-training-data",
    "error",
    """A call that nothing trains on would take batches of the training data for itself.

    All the readers of some data share one batch in a step. In a step in which training reads none, or in a refill, the
    call would draw a further batch, whose rows training then skips. Give it data of its own.""",
    example="""
      pipeline {
    -   report(accuracy = judge.score(rollout.generate(questions)))
        when step > 2 {
    +     report(accuracy = judge.score(rollout.generate(questions)))
          samples = rollout.generate(questions, n = 4)
          actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
        }
        rollout.sync(actor)
      }""",
    context=REINFORCED,
)
_ENDLESS = 10**12


def check_validation(context: Context, graph: Graph) -> None:
    experiment, training = context.spec.experiment, trained_on(graph.calls)
    last = (experiment and experiment.steps) or _ENDLESS
    for draw in graph.calls.values():
        if not isinstance(draw, Draw) or draw.id not in training:
            continue
        readers = [call for call in graph.calls.values() if call.id in training and draw.id in inputs_of(call)]
        uses = [call.guards for call in readers]
        for call in graph.calls.values():
            if call.id in training:
                continue
            if isinstance(call, Filter) and call.refill and draw.id in call.redo:
                how = "when it refills"
            elif draw.id in inputs_of(call) and steps_with_any([*uses, call.guards], last) > steps_with_any(uses, last):
                how = "in steps in which training reads none"
            else:
                continue
            context.report(
                MOVES_TRAINING_DATA(
                    f"nothing trains on this call, and it takes batches of `{draw.data}` {how}",
                    graph.places[call.id].span,
                    Label(graph.places[readers[0].id].span, "would skip those rows"),
                    help=f"give it data of its own, which may have the same `path` as `{draw.data}`",
                )
            )
