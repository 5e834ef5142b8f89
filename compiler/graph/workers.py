"""Calls of a worker's own methods."""

from collections.abc import Callable

from distrl.compiler.context import Context
from distrl.compiler.graph.arguments import UNKNOWN_ARGUMENT, passed_argument
from distrl.compiler.graph.custom_steps import Given, conformed
from distrl.compiler.graph.values import Graph, Operand, Place, Result
from distrl.compiler.plan.calls import Argument, Invoke, Value
from distrl.compiler.plan.roles import Method, Symbol
from distrl.compiler.plan.wording import counted
from distrl.compiler.user_code import check_call
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.schema.roles import Worker
from distrl.dsl.source import Span

BAD_DISPATCH = Check(
    "bad-dispatch",
    "error",
    """A worker's method cannot be dispatched as its `method` block says.

    `scatter` needs one item for each rank in every list, `split` and `split_reduce` need rows to cut, and only
    `split_reduce` averages metrics over ranks.""",
    example="""
      pool main { devices_per_node = 2, device = cpu }
      role echo: worker { class = "echo.py:Echo", pool = main, method say { dispatch = scatter } }
    - pipeline { echo.say(["a", "b", "c"]) }
    + pipeline { echo.say(["a", "b"]) }""",
    context="experiment example { steps = 1 }",
    files={"echo.py": "class Echo:\n    def say(self, word):\n        return word\n"},
)
UNCUT_LIST = Check(
    "uncut-list",
    "warning",
    """The result of a `broadcast` or `scatter` method goes, beside a batch, to a method that splits rows.

    That result is a list with one item for each rank, and no batch, so every rank gets the whole list.""",
    example="""
      pool main { devices_per_node = 2, device = cpu }
      role echo: worker {
        class = "echo.py:Echo", pool = main, method say { dispatch = split }, method ask { dispatch = rank_zero }
    -   method make { dispatch = broadcast }
    +   method make { dispatch = rank_zero }
      }
      pipeline { echo.say(echo.ask(), echo.make()) }""",
    context="experiment example { steps = 1 }",
    files={
        "echo.py": "class Echo:\n    def ask(self): ...\n    def make(self): ...\n    def say(self, rows, more): ...\n"
    },
)


def resolved_method(context: Context, role: str, block: Worker, name: str) -> Method:
    key, method = f"{role}.method.{name}", block.method[name]
    gives = {"split": "a batch", "split_reduce": "metrics"}.get(method.dispatch)
    is_metrics = gives == "metrics" if gives else method.returns == "metrics"
    help = "`split` joins the ranks' rows, and `split_reduce` averages their metrics"
    if method.dispatch in ("broadcast", "scatter") and method.returns not in ("batch", "metrics"):
        gives, help = "a list by rank", "`split` and `rank_zero` give one batch"
    elif is_metrics == (method.returns == "metrics"):
        gives = None
    if gives and context.spec.written(f"{key}.returns"):
        context.report(
            BAD_DISPATCH(
                f"`{method.dispatch}` gives {gives}, but `{name}` is declared with `returns = {method.returns}`",
                context.spec.mark(f"{key}.returns"),
                context.spec.mark(f"{key}.dispatch"),
                help=help,
            )
        )
    return Method(dispatch=method.dispatch, returns="metrics" if is_metrics else "batch")


def lower_invocation(
    context: Context, graph: Graph, node: syntax.Call, block: Worker, evaluate: Callable[[syntax.Expr], Operand]
) -> Result:
    role, name = node.role.name if node.role else "", node.function.name
    args: list[Argument] = []
    kwargs: dict[str, Argument] = {}
    spans: dict[str, Span] = {}
    values: list[Given] = []
    for given in node.arguments:
        with context.attempt():
            operand = graph.settle(evaluate(given.value), given.span)
            argument = passed_argument(context, graph, name, "an argument", given.value, operand)
            values += [(operand, given.span)] if isinstance(operand, Result) else []
            if block.method[name].dispatch == "scatter":
                _check_items(context, graph, role, name, argument, given.span)
            if given.name is None and not kwargs:
                args.append(argument)
            elif given.name and given.name.name not in kwargs:
                kwargs[given.name.name], spans[given.name.name] = argument, given.span
            else:
                fault = "is given twice" if given.name else "has no name, but follows one that has"
                raise Refusal(UNKNOWN_ARGUMENT(f"this argument of `{name}` {fault}", given.span))
    if len(args) + len(kwargs) < len(node.arguments):
        raise Refusal
    method = resolved_method(context, role, block, name)
    if method.dispatch in ("split", "split_reduce"):
        placed = [(it, given.span) for it, given in zip([*args, *kwargs.values()], node.arguments, strict=True)]
        _check_rows(context, graph, role, name, method, placed, node.span)
    symbol = Symbol(*block.worker_class)
    module = context.symbols.get(symbol)
    if module and (signature := module.members(symbol.name).signature(name, bound=True)):
        check_call(f"{symbol.name}.{name}", signature, len(args), spans, node.span)
    value, place = Value(type=method.returns), Place(node.span, {})
    id = graph.add(Invoke, f"{role}.{name}", place, value, role=role, method=name, args=tuple(args), kwargs=kwargs)
    return conformed(graph, graph.result(id), block.method[name].returns, f"{role}.{name}", values, node.span)


def _check_rows(
    context: Context,
    graph: Graph,
    role: str,
    name: str,
    method: Method,
    arguments: list[tuple[Argument, Span]],
    span: Span,
) -> None:
    marks = context.spec.mark(f"{role}.method.{name}.dispatch")
    batches = [(it, place) for it, place in arguments if it.call and graph.result(it.call).value.type != "metrics"]
    if not batches:
        message = f"`{method.dispatch}` cuts a batch into the ranks' rows, and `{name}` is given none"
        raise Refusal(BAD_DISPATCH(message, span, marks, help="pass a batch, or use `broadcast` or `rank_zero`"))
    lists = [(source, place) for it, place in batches if (source := _list_maker(context, graph, it))]
    for source, place in lists:
        maker = f"{source.role}.{source.method}"
        message = f"`{maker}` gives a list by rank, which `{method.dispatch}` cannot cut into rows"
        made = context.spec.mark(f"{source.role}.method.{source.method}.dispatch", "gives a list")
        advice = "`split` and `rank_zero` give one batch"
        if len(lists) == len(batches):
            raise Refusal(BAD_DISPATCH(message, place, made, marks, help=advice))
        context.report(UNCUT_LIST(message, place, made, marks, help=advice))


def _check_items(context: Context, graph: Graph, role: str, name: str, argument: Argument, span: Span) -> None:
    items = len(argument.constant) if isinstance(argument.constant, list) else None
    if source := _list_maker(context, graph, argument):
        items = _ranks(context, source.role) or None
    ranks = _ranks(context, role)
    if items is not None and ranks and items != ranks:
        message = f"`scatter` gives each of `{role}`'s {counted(ranks, 'rank')} one item, and this list has {items:,}"
        marks = context.spec.mark(f"{role}.method.{name}.dispatch")
        raise Refusal(BAD_DISPATCH(message, span, marks, context.spec.mark(f"{role}.pool", counted(ranks, "device"))))


def _list_maker(context: Context, graph: Graph, argument: Argument) -> Invoke | None:
    """The call behind an argument, where its result is a list with an item for each rank."""
    source = graph.calls.get(argument.call or "")
    if isinstance(source, Invoke) and isinstance(maker := context.spec.roles[source.role], Worker):
        return source if maker.method[source.method].dispatch in ("broadcast", "scatter") else None
    return None


def _ranks(context: Context, role: str) -> int:
    return sum(part.stop - part.start for part in context.devices.get(role, ()))
