"""Matches a call's arguments to its parameters, and checks their types."""

from collections.abc import Callable
from typing import Any

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED, SUPERVISED
from distrl.compiler.graph.schedules import first_number, is_schedule, schedule_of
from distrl.compiler.graph.signatures import CLIP_RANGES, FUNCTIONS, METHODS, OTHER_NAMES, REQUIRED, Builtin
from distrl.compiler.graph.values import Constant, Graph, Operand, Place, Result, described, type_of
from distrl.compiler.plan.calls import Argument
from distrl.compiler.plan.formulas import Schedule
from distrl.compiler.plan.wording import counted
from distrl.compiler.words import did_you_mean, listed
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Check, Diagnostic, Label, Refusal
from distrl.dsl.schema import forms
from distrl.dsl.source import Span
from distrl.dsl.values import Word, written
from distrl.dsl.wording import closest, listing, shortened

UNKNOWN_ARGUMENT = Check(
    "unknown-argument",
    "error",
    """A call has an argument that its function does not take, or has it twice.

    There is no mini-batch size, whose unit differs between frameworks: `updates` says into how many mini-batches the
    rows are cut.""",
    example="""
    - pipeline { actor.train(chats, loss = cross_entropy(), mini_batch = 8) }
    + pipeline { actor.train(chats, loss = cross_entropy(), updates = 2) }""",
    context=SUPERVISED,
)
MISSING_ARGUMENT = Check(
    "missing-argument",
    "error",
    "A call lacks an argument that has no default.",
    example="""
    - pipeline { actor.train(chats) }
    + pipeline { actor.train(chats, loss = cross_entropy()) }""",
    context=SUPERVISED,
)
BAD_ARGUMENT = Check(
    "bad-argument",
    "error",
    "A constant argument has the wrong form, or is out of its range.",
    example="""
    - pipeline { actor.train(chats, loss = cross_entropy(), epochs = 0.5) }
    + pipeline { actor.train(chats, loss = cross_entropy(), epochs = 2) }""",
    context=SUPERVISED,
)
WRONG_TYPE = Check(
    "wrong-type",
    "error",
    """A pipeline value is not of the type that its place takes.

    The types: prompts, examples, pairs, samples, rewards, log_probs, values, advantages, row_values, token_values,
    schedule, batch, metrics and loss.""",
    example="""
      pipeline {
        samples = rollout.generate(questions, n = 4)
    -   actor.train(samples, loss = ppo_clip(judge.score(samples)))
    +   actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
        rollout.sync(actor)
      }""",
    context=REINFORCED,
)
_FIXED = "it cannot change with the step, but `when` blocks can each have a call of their own"
ANYTHING = forms.Constant()  # that the user's Python can be given


class Arguments:
    """Every mistake in them is reported. Unless they are `whole`, the call cannot be made."""

    def __init__(
        self,
        context: Context,
        graph: Graph,
        node: syntax.Call,
        builtin: Builtin,
        evaluate: Callable[[syntax.Expr, bool], Operand],
    ) -> None:
        self.context, self.graph, self.node, self.builtin = context, graph, node, builtin
        self.place = Place(node.span, {})
        self.values: dict[str, Any] = {}
        self.schedules: dict[str, Schedule] = {}  # of the numbers that change, whose `values` are their first
        self.more: dict[str, Operand] = {}
        parameters = {parameter.name: parameter for parameter in builtin.parameters}
        accepted, named = 0, 0
        for position, argument in enumerate(node.arguments):
            with context.attempt():
                name = self._name(position, argument)
                named += 1
                self.place.arguments[name] = argument.value
                takes, node_given = parameters[name].takes if name in parameters else None, argument.value
                operand: Operand
                if name == "returns" and isinstance(node_given, syntax.Name) and isinstance(takes, forms.Choice):
                    operand = Constant(context.spec.evaluate(node_given))  # values are often named after their types
                else:
                    operand = evaluate(node_given, bool(getattr(takes, "words", ())))
                if builtin.gives != "value" and name != "where":  # those go on computing with it
                    operand = graph.settle(operand, argument.value.span)
                if name in parameters:
                    self.values[name] = self.read(name, parameters[name].takes, operand)
                else:
                    self.more[name] = operand
                accepted += 1
        absent = [parameter for name, parameter in parameters.items() if name not in self.place.arguments]
        missing = [parameter.name for parameter in absent if parameter.default is REQUIRED]
        if missing and named == len(node.arguments):
            message = f"`{builtin.name}` needs {listing(missing)}"
            raise Refusal(MISSING_ARGUMENT(message, node.span, help=f"write `{builtin.signature}`"))
        self.whole = accepted == len(node.arguments)
        self.values |= {parameter.name: parameter.default for parameter in absent if parameter.default is not REQUIRED}

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    @property
    def role(self) -> str:
        return self.node.role.name if self.node.role else ""

    @property
    def settings(self) -> dict[str, Any]:
        """The constants, in the order of the parameters."""
        constant = (each.name for each in self.builtin.parameters if isinstance(each.takes, forms.Form))
        return {name: self.values[name] for name in constant if name != "function"}

    def span(self, name: str) -> Span:
        return self.place.arguments[name].span if name in self.place.arguments else self.node.span

    def mark(self, name: str, text: str = "") -> list[Label]:
        given = self.place.arguments.get(name)
        return self.context.spec.mark(given, text) if given else [Label(self.node.span, text)]

    def read(self, name: str, takes: tuple[str, ...] | forms.Form, operand: Operand) -> Any:
        context, graph, node = self.context, self.graph, self.place.arguments[name]
        if isinstance(takes, forms.Real) and is_schedule(operand):
            # Whether samples are greedy decides what a step computes, so it cannot change.
            within = forms.Real(above=0) if (self.builtin.name, name) == ("generate", "temperature") else takes
            self.schedules[name] = schedule_of(context, graph, operand, node.span, within)
            return first_number(context, graph, self.schedules[name])
        return read(context, graph, self.builtin.name, name, node, takes, operand)

    def _name(self, position: int, argument: syntax.Argument) -> str:
        builtin, names = self.builtin, [parameter.name for parameter in self.builtin.parameters]
        usage = f"write `{builtin.signature}`"
        if argument.name is None:
            if any(earlier.name for earlier in self.node.arguments[:position]):
                message = "an argument without a name follows one with a name"
                raise Refusal(UNKNOWN_ARGUMENT(message, argument.span, help=usage))
            if position >= len(names):
                message = (
                    f"`{builtin.name}` takes {counted(len(names), 'argument')} without a name, and this is one more"
                )
                raise Refusal(UNKNOWN_ARGUMENT(message, argument.span, help=usage))
            return names[position]
        name = argument.name.name
        if name in self.place.arguments:
            first = Label(self.span(name), "first given here")
            raise Refusal(UNKNOWN_ARGUMENT(f"`{builtin.name}` is given `{name}` twice", argument.span, first))
        if name in names or builtin.more:
            return name
        advice = did_you_mean(name, set(names) - self.place.arguments.keys(), argument.name.span, usage)
        role = self.context.spec.roles.get(self.role)
        if OTHER_NAMES.get(name) == "updates" and "updates" in names:
            advice = {"help": "say how many mini-batches the rows are cut into: `updates` = rows / rows in each"}
        elif name == "where" and "loss" in names:
            advice = {"help": "each term of the loss has its own: `ppo_clip(advantages, where = ..)`"}
        elif name in CLIP_RANGES and "low" in names:
            given = shortened(argument.value.span.text)
            advice = {"help": f"each side of the clip has its own argument: write `low = {given}, high = {given}`"}
        elif OTHER_NAMES.get(name) in names:
            advice = {"help": f"here it is called `{OTHER_NAMES[name]}`: {usage}"}
        elif role and name in type(role).model_fields:
            advice = {"help": f"`{name}` is a key of the role: set it in `role {self.role}`"}
        raise Refusal(UNKNOWN_ARGUMENT(f"`{builtin.name}` has no argument `{name}`", argument.name.span, **advice))


def read(
    context: Context,
    graph: Graph,
    function: str,
    name: str,
    node: syntax.Expr,
    takes: tuple[str, ...] | forms.Form,
    operand: Operand,
) -> Any:
    """The value of a constant, or else the operand itself."""
    if isinstance(takes, forms.Form) and isinstance(operand, Constant):
        try:
            return takes.read(operand.value)
        except forms.Mismatch as mismatch:
            raise Refusal(_bad_constant(context, function, name, node, mismatch)) from None
    type = type_of(operand)
    if isinstance(takes, tuple) and (type in takes or (type == "row_values" and "rewards" in takes)):
        return operand
    wanted = takes.description if isinstance(takes, forms.Form) else listed(takes, "or")
    origin = [Label(graph.places[operand.id].span, f"gives {type_of(operand)}")] if isinstance(operand, Result) else []
    help = _makers(takes[0]) if isinstance(takes, tuple) else _FIXED if type == "schedule" else None
    if name == "by" and type in ("advantages", "log_probs", "token_values"):
        help = "`mean(..)` gives one number for each row"
    raise Refusal(
        WRONG_TYPE(
            f"`{function}` takes {wanted} as `{name}`, but `{shortened(node.span.text)}` is {described(operand)}"
            if wanted != name
            else f"`{function}` takes {wanted}, but `{shortened(node.span.text)}` is {described(operand)}",
            Label(node.span, type_of(operand)),
            origin,
            help=help,
        )
    )


def passed_argument(
    context: Context, graph: Graph, function: str, name: str, node: syntax.Expr, given: Operand
) -> Argument:
    """For the user's Python."""
    if isinstance(given, Result):
        return Argument(call=given.id)
    if is_schedule(given):
        return Argument(schedule=schedule_of(context, graph, given, node.span))
    return Argument(constant=read(context, graph, function, name, node, ANYTHING, given))


def _bad_constant(
    context: Context, function: str, name: str, node: syntax.Expr, mismatch: forms.Mismatch
) -> Diagnostic:
    value, form = mismatch.value, mismatch.form
    message = f"`{name}` of `{function}` must be {form.description}, not `{shortened(written(value))}`"
    advice: dict[str, Any] = {"help": mismatch.help}
    if isinstance(value, Word):
        advice = did_you_mean(value.name, [*form.words, *context.spec.evaluator.params], value.span)
    elif meant := closest(written(value).strip('"'), form.words):
        advice = did_you_mean(meant, form.words, node.span)
    return BAD_ARGUMENT(message, context.spec.mark(node), **advice)


def _makers(type: str) -> str | None:
    makers = [f"ROLE.{name}(..)" for name, method in METHODS.items() if method.gives == type]
    makers += [f"{name}(..)" for name, function in FUNCTIONS.items() if function.gives == type]
    if type == "prompts":
        return "prompts come from `data NAME: prompts`"
    return f"get {type} from {listing(makers[:4], 'or')}" if makers and type != "metrics" else None
