"""The graph as it is written, and what the pipeline's expressions stand for."""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from distrl.compiler.plan.calls import Call, Combine, Grain, Guard, LossTerm, Value, ValueType
from distrl.compiler.plan.formulas import Formula, Schedule
from distrl.dsl import syntax, values
from distrl.dsl.source import Span
from distrl.dsl.wording import shortened


class Result(NamedTuple):
    """That of a call."""

    id: str
    value: Value

    @property
    def rows(self) -> str:
        return self.value.lineage or self.id

    def describing(self, type: ValueType, grain: Grain = "row") -> Value:
        """A value of another type for the same rows."""
        return replace(self.value, type=type, names=(), grain=grain if type == "rewards" else "row")


class Expression(NamedTuple):
    """Arithmetic. With values in it, it becomes one call when it is needed, and without any it is a schedule."""

    formula: Formula
    type: str = "schedule"
    grain: Grain = "row"
    first: Result | None = None  # of its values, all of which describe the same rows
    coefficients: tuple[Schedule, ...] = ()  # the schedules in it


class Term(NamedTuple):
    term: LossTerm
    span: Span


class Loss(NamedTuple):
    terms: tuple[Term, ...]


class Constant(NamedTuple):
    value: values.Value


class Declaration(NamedTuple):
    name: str
    keyword: str


Operand = Result | Expression | Loss | Constant | Declaration | None
AnyCall = TypeVar("AnyCall", bound=Call)


def type_of(operand: Operand) -> str:
    match operand:
        case Result():
            return operand.value.type
        case Declaration():
            return operand.keyword
        case Expression():
            return operand.type
    return "nothing" if operand is None else type(operand).__name__.lower()


def described(operand: Operand) -> str:
    if isinstance(operand, Constant):
        return f"the constant `{shortened(values.written(operand.value))}`"
    name = type_of(operand)
    return f"a {name}" if isinstance(operand, Loss | Declaration) or name in ("batch", "schedule") else name


class Place(NamedTuple):
    """Where a call is written."""

    span: Span
    arguments: dict[str, syntax.Expr]


class Graph:
    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}  # in written order
        self.places: dict[str, Place] = {}
        self.stems: dict[str, str] = {}  # each id without what tells it from its namesakes
        self.lags: dict[str, int] = {}  # of each sync
        self.guards: tuple[Guard, ...] = ()  # of the block that is being read
        self.complete = True  # no statement was refused

    @property
    def evaluates(self) -> bool:
        """Whether an `evaluate` block is being read."""
        return any(guard.evaluation for guard in self.guards)

    def add(self, kind: type[AnyCall], name: str, place: Place, value: Value | None = None, /, **fields: Any) -> str:
        """Rows that have no lineage yet start one."""
        id, count = name, 1
        while id in self.calls:
            count += 1
            id = f"{name}#{count}"
        if value and value.lineage is None and value.type not in ("batch", "metrics"):
            value = replace(value, lineage=id)
        self.calls[id] = kind(id=id, guards=self.guards, result=value, **fields)
        self.places[id], self.stems[id] = place, name
        return id

    def result(self, id: str) -> Result:
        value = self.calls[id].result
        assert value is not None
        return Result(id, value)

    def settle(self, operand: Operand, span: Span) -> Operand:
        if not isinstance(operand, Expression) or operand.first is None:
            return operand
        value = operand.first.describing(operand.type, operand.grain)  # type: ignore[arg-type]
        logged = {f"coefficient{f'_{n}' * (n > 1)}": it for n, it in enumerate(dict.fromkeys(operand.coefficients), 1)}
        text = "" if '"' in span.text else shortened(span.text)  # an argument in it could be a secret
        fields = {"rows": operand.first.rows, "formula": operand.formula, "text": text}
        return self.result(self.add(Combine, "combine", Place(span, {}), value, schedules=logged, **fields))

    def name(self, id: str, name: str) -> None:
        value = self.result(id).value
        self.calls[id] = replace(self.calls[id], result=replace(value, names=(*value.names, name)))

    def at(self, id: str, argument: str) -> syntax.Expr | None:
        return self.places[id].arguments.get(argument)
