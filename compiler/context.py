"""What the compiler's passes know so far. Whatever has an error is left out, and later passes skip it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Pool, Slice
from distrl.compiler.plan.roles import Symbol
from distrl.compiler.python_source import Namespace
from distrl.dsl.diagnostic import Diagnostic, Refusal
from distrl.dsl.schema.roles import ModelRole
from distrl.dsl.spec import Spec


class Context:
    def __init__(self, spec: Spec, row_counts: Mapping[str, int] | None = None) -> None:
        self.spec = spec
        self.row_counts = row_counts or {}  # of the data that is drawn whole, where its files are at hand
        self.diagnostics: list[Diagnostic] = []
        self.models: dict[str, Model] = {}
        self.shapeless: set[str] = set()  # the sources whose config.json is needed, and not at hand
        self.pools: dict[str, Pool] = {}
        self.devices: dict[str, tuple[Slice, ...]] = {}  # by the key of a role, or of its edge: "actor.edge"
        self.unsized: set[str] = set()  # roles with a mistake that would distort an estimate of their memory
        self.modules: dict[str, Namespace | None] = {}  # by the path of a Python file
        self.symbols: dict[Symbol, Namespace] = {}  # the module of each function or class that was found

    def report(self, diagnostic: Diagnostic) -> None:
        if diagnostic not in self.diagnostics:
            self.diagnostics.append(diagnostic)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Records a refusal, and goes on after the block."""
        try:
            yield
        except Refusal as refusal:
            if refusal.diagnostic:
                self.report(refusal.diagnostic)

    @property
    def error_count(self) -> int:
        return sum(diagnostic.severity == "error" for diagnostic in self.diagnostics)

    def is_doubtful(self, role: str) -> bool:
        """Whether a mistake in the role, its model, its pools or the data would distort an estimate of its memory."""
        pools = (part.pool for key in (role, f"{role}.edge") for part in self.devices.get(key, ()))
        return role in self.unsized or not self.spec.doubtful.isdisjoint(
            (role, self.model_name(role), *pools, *self.spec.data)
        )

    def kind(self, name: str) -> str:
        return self.spec.declared[name].kind or ""

    def model_name(self, role: str | None) -> str | None:
        block = self.spec.roles.get(role or "")
        return block.model if isinstance(block, ModelRole) else None

    def is_own(self, name: str) -> bool:
        """Whether the spec's own file declares it. What an import offers need not be used."""
        return self.spec.declared[name].span.source is self.spec.source
