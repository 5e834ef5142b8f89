"""A spec that runs has an experiment and a pipeline, and an end."""

from distrl.compiler.checks.validation import check_validation
from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.graph.values import Graph
from distrl.compiler.lower.assemble import training_data
from distrl.compiler.plan.calls import Report
from distrl.compiler.plan.guards import training_steps
from distrl.compiler.plan.wording import counted
from distrl.dsl.checks import UNKNOWN_NAME
from distrl.dsl.diagnostic import Check
from distrl.dsl.schema.roles import TrainedRole
from distrl.dsl.source import Span
from distrl.dsl.wording import listing

NOTHING_TO_RUN = Check(
    "nothing-to-run",
    "error",
    """A spec lacks its `experiment` or its `pipeline`, or the pipeline calls no role.

    A file with neither is a library: it lints and can be imported, but does not compile.""",
    example="""
    - pipeline { }
    + pipeline { actor.train(chats, loss = cross_entropy()) }""",
    context=SUPERVISED,
)
ENDLESS_PASSES = Check(
    "endless-passes",
    "error",
    "`passes` counts passes over the training data's files, and the pipeline trains on none.",
    example="""
    - experiment example { passes = 2 }
    + experiment example { steps = 20 }
      data chats: random { batch = 16, max_tokens = 64 }""",
    context=SUPERVISED,
)
LONG_WARMUP = Check(
    "long-warmup",
    "error",
    "A warm-up is longer than the role's training, which would never reach `lr`. Only steps in which it trains count.",
    example="""
      experiment example { steps = 12 }
    - role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-5, warmup = 100 } }
    + role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-5, warmup = 10% } }""",
    context=SUPERVISED,
)


def check_blocks(context: Context, must_run: bool) -> None:
    spec = context.spec
    if spec.is_library and must_run:
        message = f"{spec.source.name} has no `experiment` and no `pipeline`, so it is a library"
        context.report(NOTHING_TO_RUN(message, Span(spec.source, 0, 0), help="compile a spec that imports it"))
    elif spec.pipeline and not spec.has("experiment"):
        message, help = "there is a pipeline, but no experiment", "add `experiment NAME { steps = 100 }`"
        context.report(NOTHING_TO_RUN(message, spec.pipeline.keyword.span, help=help))
    elif spec.name and not spec.has("pipeline"):
        message, help = f"experiment `{spec.name}` has no pipeline", "add `pipeline { .. }` with the calls of one step"
        context.report(NOTHING_TO_RUN(message, spec.span(spec.name), help=help))


def check_length(context: Context, graph: Graph) -> None:
    spec = context.spec
    if spec.pipeline and not any(hasattr(call, "role") for call in graph.calls.values()):
        context.report(NOTHING_TO_RUN("the pipeline calls no role", spec.pipeline.keyword.span))
    elif spec.experiment and spec.experiment.passes:
        data = training_data(graph)
        if data is None or context.kind(data) == "random":
            cause = f"`{data}` is random, and has no end" if data else "the pipeline reads no data"
            marks = spec.mark(f"{spec.name}.passes") + (spec.mark(data) if data else [])
            context.report(ENDLESS_PASSES(f"`passes` cannot be counted: {cause}", marks, help="give `steps`"))
    _check_warmups(context, graph)
    check_validation(context, graph)
    _check_best(context, graph)


def _check_best(context: Context, graph: Graph) -> None:
    spec = context.spec
    metric = spec.experiment.checkpoint.keep_best if spec.experiment else None
    names = [call.name for call in graph.calls.values() if isinstance(call, Report) and call.evaluates]
    if metric and metric.partition("/")[0] not in names:
        help = f"they report {listing(names)}" if names else f"add `evaluate every 50 {{ report({metric} = ..) }}`"
        marks = spec.mark(f"{spec.name}.checkpoint.keep_best")
        context.report(UNKNOWN_NAME(f"no `evaluate` block reports `{metric}`", marks, help=help))


def _check_warmups(context: Context, graph: Graph) -> None:
    spec = context.spec
    last = spec.experiment.steps if spec.experiment else None
    for name, role in spec.roles.items():
        if not last or not isinstance(role, TrainedRole):
            continue
        if 0 < (steps := training_steps(graph.calls.values(), name, last)) < role.optimizer.warmup:
            context.report(
                LONG_WARMUP(
                    f"`{name}` warms up for {role.optimizer.warmup:,.0f} steps, and trains in only {steps:,}",
                    spec.mark(f"{name}.optimizer.warmup"),
                    spec.mark(f"{spec.name}.steps", counted(last, "step")),
                    help="lower `warmup`, or write it as a share of the role's steps, such as `10%`",
                )
            )
