"""Numbers that change with the step."""

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.values import Expression, Graph, Operand
from distrl.compiler.plan.formulas import Schedule
from distrl.compiler.plan.guards import first_step
from distrl.compiler.plan.schedules import steps_to_check
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.schema.forms import Real
from distrl.dsl.source import Span
from distrl.dsl.wording import shortened

BAD_SCHEDULE = Check(
    "bad-schedule",
    "error",
    """A number that changes with the step leaves the range of its argument, or divides by zero, in some step.

    With `passes`, the last step is known only once the data is read, so the run checks this before it starts.""",
    example="""
      pipeline {
    -   samples = rollout.generate(questions, n = 4, temperature = 1 - step / steps)
    +   samples = rollout.generate(questions, n = 4, temperature = ramp(1, 0.5))
        actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
        rollout.sync(actor)
      }""",
    context=REINFORCED,
)
_ANY = Real()
_LONG_RUN = 10**6  # stands for `steps` where only the data says what it is


def is_schedule(operand: Operand) -> bool:
    return isinstance(operand, Expression) and operand.first is None


def schedule_of(context: Context, graph: Graph, operand: Operand, span: Span, within: Real = _ANY) -> Schedule:
    assert isinstance(operand, Expression)
    bounds = {"least": within.least, "above": within.above, "most": within.most}
    schedule = Schedule(formula=operand.formula, text=shortened(span.text), **bounds)
    steps = known_steps(context)
    if fault := schedule.fault(checked_steps(context, graph), steps or _LONG_RUN):
        length = context.spec.mark(f"{context.spec.name}.steps", f"{steps:,} steps") if steps else []
        help = "bound it with `min` or `max`, or write `ramp(FIRST, LAST)`"
        raise Refusal(BAD_SCHEDULE(fault, span, length, help=help))
    return schedule


def known_steps(context: Context) -> int | None:
    return context.spec.experiment.steps if context.spec.experiment else None


def checked_steps(context: Context, graph: Graph) -> list[int]:
    if steps := known_steps(context):
        return list(steps_to_check(graph.guards, steps))
    return [step] if (step := first_step(graph.guards)) else []


def first_number(context: Context, graph: Graph, schedule: Schedule) -> float:
    """In a block that never runs, a number that every range holds."""
    step = first_step(graph.guards, steps := known_steps(context))
    return float(schedule.at(step, steps or _LONG_RUN)) if step else 1.0
