"""A spec, evaluated and validated: all that is right in it, and diagnostics for the rest."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from distrl.dsl import syntax
from distrl.dsl.diagnostic import Diagnostic, Label, Refusal
from distrl.dsl.evaluate import Evaluator
from distrl.dsl.schema.blocks import Cluster, Data, Experiment, Health, Model, Pool
from distrl.dsl.schema.roles import Role
from distrl.dsl.source import Source, Span
from distrl.dsl.values import Value

Reader = Callable[[Path], str]  # raises OSError or UnicodeError


class Declared(NamedTuple):
    keyword: str  # "param", "experiment", "model", "pool", "data" or "role"
    kind: str | None  # such as "prompts" or "policy"
    span: Span  # of its name


class Setting(NamedTuple):
    """One override, from `--set` or a sweep. Both can be given to `overridden`."""

    key: syntax.Name
    expression: syntax.Expr | None  # None for words that only a text key can take
    span: Span  # of the value


class Axis(NamedTuple):
    """One line of a sweep."""

    grows: bool
    keys: tuple[str, ...]
    points: tuple[tuple[Setting, ...], ...]  # a setting for each key
    values: tuple[tuple[object, ...], ...]  # the same, as JSON holds them
    span: Span


class Spec:
    """Keys are dotted, as in `--set`: `actor.parallel.tp`, `cluster.nodes`, `shift.method.add_one.dispatch`.

    A block with an error is missing from its table, or holds stand-ins. Its name is in `declared` either way.
    """

    def __init__(self, source: Source, settings: tuple[str | Setting, ...], read: Reader) -> None:
        self.source = source
        self.settings = settings
        self.read = read
        self.files: dict[Source, tuple[syntax.Declaration, ...]] = {}  # the spec's own first, then its imports
        self.diagnostics: list[Diagnostic] = []
        self.declared: dict[str, Declared] = {}
        self.names_known = True  # false when an unreadable import or header may hide declarations
        self.blocks: dict[str, syntax.Block] = {}  # the top-level ones that could be read, overrides applied
        self.entries: dict[str, syntax.Assign | syntax.Block] = {}  # every written key and block, overrides applied
        self.doubtful: set[str] = set()  # blocks kept despite an error, and their keys from which nothing follows
        self.evaluator = Evaluator({}, self.diagnostics)

        self.name: str | None = None  # the experiment's
        self.experiment: Experiment | None = None
        self.cluster: Cluster | None = None
        self.health: Health | None = None
        self.models: dict[str, Model] = {}
        self.pools: dict[str, Pool] = {}
        self.data: dict[str, Data] = {}  # the kind is `declared[name].kind`
        self.roles: dict[str, Role] = {}
        self.pipeline: syntax.Pipeline | None = None
        self.sweep: tuple[Axis, ...] = ()

    @property
    def ok(self) -> bool:
        return not any(diagnostic.severity == "error" for diagnostic in self.diagnostics)

    def has(self, keyword: str) -> bool:
        """Whether such a block is written, with or without errors, or may be in something that could not be read."""
        return not self.names_known or any(
            not isinstance(declaration, syntax.Param | syntax.Import) and declaration.keyword.name == keyword
            for declarations in self.files.values()
            for declaration in declarations
        )

    @property
    def is_library(self) -> bool:
        return not self.has("experiment") and not self.has("pipeline")

    def evaluate(self, expression: syntax.Expr) -> Value:
        """A constant expression's value, with parameters filled in. Raises `Refusal`."""
        return self.evaluator.evaluate(expression)

    def report(self, refusal: Refusal) -> None:
        if refusal.diagnostic:
            self.diagnostics.append(refusal.diagnostic)

    def unnamed(self, keyword: str) -> str:
        """The key of the `cluster` or `health` block. It yields the word to a block that has it as its name."""
        taken = keyword in self.declared and self.declared[keyword].keyword != "param"
        return f"{keyword} block" if taken else keyword

    def written(self, key: str) -> bool:
        return key in self.entries

    def span(self, key: str) -> Span:
        """Where the key is set, or else the header of the nearest block around it."""
        while key and key not in self.entries:
            key = key.rpartition(".")[0]
        entry = self.entries.get(key)
        if entry is None:
            return Span(self.source, 0, 0)
        return entry.header if isinstance(entry, syntax.Block) else entry.span

    def mark(self, place: str | syntax.Expr, text: str = "") -> list[Label]:
        """A label on a key or an expression, and one on each parameter that contributes to it."""
        if not isinstance(place, str):
            return [Label(place.span, text), *self.evaluator.contributions(place)]
        entry = self.entries.get(place)
        behind = self.evaluator.contributions(entry.value) if isinstance(entry, syntax.Assign) else []
        if isinstance(entry, syntax.Block) and "." in place:
            # The block's own line does not show what overrides have changed in it.
            behind = [Label(inner.span) for inner in entry.entries if inner.span.source is not entry.span.source]
        return [Label(self.span(place), text), *behind]
