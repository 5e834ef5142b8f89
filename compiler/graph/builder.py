"""Reads the pipeline's statements in order. A name whose statement was refused makes no further errors."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.graph import arithmetic
from distrl.compiler.graph.arguments import WRONG_TYPE, Arguments
from distrl.compiler.graph.blocks import guards_of
from distrl.compiler.graph.evaluation import BAD_EVALUATION, OWN_VALUES, check_evaluations, guard_of
from distrl.compiler.graph.fields import lower_field
from distrl.compiler.graph.functions import lower_function
from distrl.compiler.graph.ids import settle_ids
from distrl.compiler.graph.methods import check_updates, lower_method, method_of
from distrl.compiler.graph.signatures import FUNCTIONS, METHODS
from distrl.compiler.graph.values import (
    Constant,
    Declaration,
    Expression,
    Graph,
    Operand,
    Place,
    Result,
    described,
    type_of,
)
from distrl.compiler.graph.workers import lower_invocation
from distrl.compiler.plan.calls import Draw, Guard, Value, ValueType
from distrl.compiler.words import did_you_mean
from distrl.dsl import syntax, values
from distrl.dsl.checks import UNKNOWN_NAME
from distrl.dsl.diagnostic import Check, Diagnostic, Label, Refusal
from distrl.dsl.evaluate import Evaluator
from distrl.dsl.schema.roles import Worker
from distrl.dsl.source import Span
from distrl.dsl.wording import listing, shortened

ASSIGNED_TWICE = Check(
    "assigned-twice",
    "error",
    "A pipeline name is assigned twice, or is already that of a parameter, a role or data.",
    example="""
      pipeline {
        loss = cross_entropy()
    -   loss = loss - 0.01 * entropy()
    -   actor.train(chats, loss = loss)
    +   actor.train(chats, loss = loss - 0.01 * entropy())
      }""",
    context=SUPERVISED,
)
OUT_OF_SCOPE = Check(
    "out-of-scope",
    "error",
    "A pipeline name is used before it is assigned, or outside the `every` or `when` block that assigns it.",
    example="""
      pipeline {
    -   every 2 { loss = cross_entropy() }
    +   loss = cross_entropy()
        actor.train(chats, loss = loss)
      }""",
    context=SUPERVISED,
)
UNKNOWN_FUNCTION = Check(
    "unknown-function",
    "error",
    "The pipeline calls a function that the language does not have.",
    example="""
    - pipeline { actor.train(chats, loss = crossentropy()) }
    + pipeline { actor.train(chats, loss = cross_entropy()) }""",
    context=SUPERVISED,
)
UNUSED_VALUE = Check(
    "unused-value",
    "warning",
    """A value is computed and never used.

    Often a loss lacks a term that was meant to be in it. Named rewards count as used, since they are logged.""",
    example="""
      pipeline {
        bonus = 0.01 * entropy()
    -   actor.train(chats, loss = cross_entropy())
    +   actor.train(chats, loss = cross_entropy() - bonus)
      }""",
    context=SUPERVISED,
)
_DATA_TYPES: dict[str, ValueType] = {"prompts": "prompts", "pairs": "pairs"}


class _Binding:
    def __init__(self, name: syntax.Name) -> None:
        self.span = name.span
        self.operand: Operand = None  # None where its statement was refused
        self.used = False


def build_graph(context: Context, pipeline: syntax.Pipeline) -> Graph:
    builder = _Builder(context, pipeline)
    builder.block(pipeline.statements)
    builder.graph.complete &= check_evaluations(context, builder.graph)
    if builder.graph.complete:
        for diagnostic in builder.unused():
            context.report(diagnostic)
    settle_ids(builder.graph)
    return builder.graph


def _is_plain(node: syntax.Expr) -> bool:
    """Whether a key could have it too."""
    signs = (each.operator for each in syntax.walk(node) if isinstance(each, syntax.Binary))
    return set(signs) <= set("+-*/") and not any(isinstance(each, syntax.Call) for each in syntax.walk(node))


class _Builder:
    def __init__(self, context: Context, pipeline: syntax.Pipeline) -> None:
        self.context, self.spec, self.graph = context, context.spec, Graph()
        self.assigned = {
            node.name.name: node.name.span for node in syntax.walk(pipeline) if type(node) is syntax.Assign
        }
        self.scope: ChainMap[str, _Binding] = ChainMap()
        self.constants: ChainMap[str, syntax.Assign | None] = ChainMap()
        self.hidden: set[str] = set()  # the step's names that an evaluation cannot see
        self.bindings: list[_Binding] = []
        self.discarded: list[tuple[Span, Operand]] = []

    def block(self, statements: Sequence[syntax.Statement]) -> None:
        outer = self.scope, self.constants
        self.scope, self.constants = self.scope.new_child(), self.constants.new_child()
        # Wherever it is written, an evaluation follows the step.
        for statement in sorted(statements, key=lambda it: isinstance(it, syntax.Evaluate)):
            accepted = False
            with self.context.attempt():
                self._statement(statement)
                accepted = True
            self.graph.complete &= accepted
        self.scope, self.constants = outer

    def unused(self) -> Iterator[Diagnostic]:
        named = [(each.span, each.operand) for each in self.bindings if not each.used]
        for span, operand in [
            pair for pair in named if type_of(pair[1]) not in ("rewards", "row_values")
        ] + self.discarded:
            # Training and workers' methods have effects of their own.
            if type_of(operand) not in ("nothing", "metrics", "batch"):
                message = f"`{shortened(span.text)}` is {described(operand)} that nothing uses"
                yield UNUSED_VALUE(message, span, help="use it, `report` it, or remove it")

    def _statement(self, node: syntax.Statement) -> None:
        if isinstance(node, syntax.Assign):
            self._assign(node)
        elif isinstance(node, syntax.Every | syntax.When | syntax.Evaluate) and self._is_misplaced(node):
            message = "an `evaluate` block can neither hold another block nor stand in one"
            raise Refusal(
                BAD_EVALUATION(message, node.span, help="write `evaluate every N { .. }` in the pipeline itself")
            )
        elif isinstance(node, syntax.Evaluate):
            self._evaluation(node)
        elif isinstance(node, syntax.Every | syntax.When):
            outer, guards = self.graph.guards, list[Guard]()
            with self.context.attempt():
                guards += guards_of(self.context, self.graph, node, self._value)
            self.graph.guards = (*outer, *guards)
            self.block(node.body)
            self.graph.guards = outer
            self.graph.complete &= bool(guards)
        else:
            self.discarded.append((node.span, self._value(node)))

    def _is_misplaced(self, block: syntax.Statement) -> bool:
        return self.graph.evaluates or (isinstance(block, syntax.Evaluate) and len(self.scope.maps) > 2)

    def _evaluation(self, node: syntax.Evaluate) -> None:
        """It sees the step's constants and losses. The names of its other values are free again."""
        guard, outer = guard_of(self.context, self.graph, node, self._value), self.scope
        self.hidden = {
            name for name, it in outer.items() if type_of(it.operand) not in ("constant", "schedule", "loss")
        }
        self.scope = ChainMap({name: it for name, it in outer.items() if name not in self.hidden})
        self.graph.guards = (guard,)
        self.block(node.body)
        self.scope, self.graph.guards = outer, ()

    def _assign(self, node: syntax.Assign) -> None:
        name, binding = node.name.name, _Binding(node.name)
        declared = self.spec.declared.get(name)
        if name in self.scope or (declared and declared.keyword in ("param", "data", "role")):
            first = self.scope[name].span if name in self.scope else self.spec.declared[name].span
            what = "assigned" if name in self.scope else f"declared, as `{self.spec.declared[name].keyword} {name}`"
            message = f"`{name}` is already {what}"
            self.context.report(ASSIGNED_TWICE(message, node.name.span, Label(first, "first here"), help="rename it"))
            self.scope[name] = binding
            raise Refusal
        try:
            operand = self.graph.settle(self._value(node.value), node.value.span)
            if operand is None or isinstance(operand, Declaration):
                message = f"`{shortened(node.value.span.text)}` is {described(operand)}, and only a value can be named"
                raise Refusal(WRONG_TYPE(message, node.value.span))
            binding.operand = operand
        finally:
            self.scope[name] = binding
        self.bindings.append(binding)
        if isinstance(operand, Result):
            self.graph.name(operand.id, name)
        elif isinstance(operand, Constant):
            computed = syntax.Number(operand.value, "", node.value.span)  # type: ignore[arg-type]
            self.constants[name] = node if _is_plain(node.value) else node._replace(value=computed)

    def _evaluate(self, node: syntax.Expr) -> Operand:
        match node:
            case syntax.Name():
                return self._look_up(node)
            case syntax.Call():
                return self._call(node)
            case syntax.Field():
                return lower_field(self.context, self.graph, node, self._value(node.owner))
            case syntax.Binary():
                (left, right), places = self._evaluate_all(node.left, node.right), (node.left.span, node.right.span)
            case syntax.Negate():
                left, right, places = Constant(-1), self._evaluate(node.operand), (node.span, node.operand.span)
            case _:
                for name in syntax.used_names(node):
                    self._evaluate(name)
                return Constant(self._constant(node))
        sign: Any = node.operator if isinstance(node, syntax.Binary) else "*"
        if isinstance(left, Constant) and isinstance(right, Constant) and _is_plain(node):
            return Constant(self._constant(node))
        for side in (left, right):
            self._refuse_unknown(side)
        return arithmetic.apply(self.context, self.graph, sign, (left, places[0]), (right, places[1]), node.span)

    def _evaluate_all(self, *nodes: syntax.Expr) -> list[Operand]:
        operands = []
        for node in nodes:
            with self.context.attempt():
                operands.append(self._evaluate(node))
        if len(operands) < len(nodes):
            raise Refusal
        return operands

    def _constant(self, node: syntax.Expr) -> values.Value:
        if not self.constants:
            return self.spec.evaluate(node)
        return Evaluator({**self.spec.evaluator.params, **self.constants}, self.context.diagnostics).evaluate(node)

    def _look_up(self, node: syntax.Name) -> Operand:
        name = node.name
        if binding := self.scope.get(name):
            binding.used = True
            if binding.operand is None:
                raise Refusal
            return binding.operand
        declared = self.spec.declared.get(name)
        if declared and declared.keyword == "data":
            return self._draw(node)
        if declared and declared.keyword == "role":
            return Declaration(name, "role")
        if self._is_built_in(name):
            return Expression((name,))  # type: ignore[arg-type]
        if name in self.hidden:
            message, assigned = f"`{name}` belongs to the training step", Label(self.assigned[name], "assigned here")
            raise Refusal(BAD_EVALUATION(message, node.span, assigned, help=OWN_VALUES))
        if name in self.assigned and not (declared and declared.keyword == "param"):
            earlier = any(each.span.text == name for each in self.bindings)
            message = f"`{name}` is used {'outside the block that assigns it' if earlier else 'before it is assigned'}"
            help = "assign it before the block, or move this into it" if earlier else "statements run in written order"
            raise Refusal(OUT_OF_SCOPE(message, node.span, Label(self.assigned[name], "assigned here"), help=help))
        return Constant(self.spec.evaluate(node))

    def _is_built_in(self, name: str) -> bool:
        """A parameter or a value of the same name hides it."""
        declared = self.spec.declared.get(name)
        is_hidden = name in self.scope or (declared and declared.keyword in ("param", "data", "role"))
        return name in ("step", "steps") and not is_hidden

    def _refuse_unknown(self, operand: Operand) -> None:
        """A bare word can be a choice, so it is unknown only where no choice is taken."""
        word = operand.value if isinstance(operand, Constant) else None
        if not isinstance(word, values.Word) or word.name in self.spec.declared:
            return
        if not self.spec.names_known:
            raise Refusal
        advice = did_you_mean(word.name, [*self.scope, *self.spec.declared, "step", "steps"], word.span)
        if word.name in FUNCTIONS:
            advice = {"help": f"it is a function: write `{FUNCTIONS[word.name].signature}`"}
        raise Refusal(UNKNOWN_NAME(f"nothing is named `{word.name}`", word.span, **advice))

    def _value(self, node: syntax.Expr, is_choice: bool = False) -> Operand:
        if (
            is_choice
            and isinstance(node, syntax.Name)
            and node.name not in self.scope
            and not self._is_built_in(node.name)
        ):
            return Constant(self.spec.evaluate(node))  # data or a role of this name hides no choice
        operand = self._evaluate(node)
        if not is_choice:
            self._refuse_unknown(operand)
        return operand

    def _draw(self, node: syntax.Name) -> Result:
        data, graph, name = self.spec.data.get(node.name), self.graph, node.name
        if data is None:
            raise Refusal
        for call in graph.calls.values():
            is_ours = call.guards == graph.guards if graph.evaluates else not call.evaluates
            if isinstance(call, Draw) and call.data == name and is_ours:
                return graph.result(call.id)
        kind = self.context.kind(name)
        is_whole = data.batch == "all" or (graph.evaluates and kind != "random")
        rows = self.context.row_counts.get(name) if is_whole else int(data.batch)
        value = Value(type=_DATA_TYPES.get(kind, "examples"), rows=rows, prompt_tokens=data.max_tokens)
        return graph.result(graph.add(Draw, f"{name}.draw", Place(node.span, {}), value, data=name))

    def _call(self, node: syntax.Call) -> Operand:
        name = node.function.name
        try:
            if node.role is None:
                builtin = FUNCTIONS.get(name)
                if builtin is None:
                    advice = did_you_mean(
                        name, FUNCTIONS, node.function.span, f"the functions are {listing(FUNCTIONS)}"
                    )
                    if name in METHODS:
                        advice = {"help": f"it is a method: write `ROLE.{METHODS[name].signature}`"}
                    raise Refusal(UNKNOWN_FUNCTION(f"there is no function `{name}`", node.function.span, **advice))
            else:
                builtin = method_of(self.context, node, node.role, self._value(node.role))
        except Refusal:
            for argument in node.arguments:
                with self.context.attempt():
                    self._value(argument.value, is_choice=argument.name is not None)
            raise
        if builtin is None:
            role = self.spec.roles[node.role.name if node.role else ""]
            assert isinstance(role, Worker)
            return lower_invocation(self.context, self.graph, node, role, self._value)
        arguments = Arguments(self.context, self.graph, node, builtin, self._value)
        if not arguments.whole:
            check_updates(arguments)
            raise Refusal
        return lower_method(arguments) if node.role else lower_function(arguments)
