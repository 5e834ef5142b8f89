"""The plan: everything that is decided before a launch."""

from dataclasses import dataclass, field, replace

from distrl.compiler.plan.calls import Call, Sync, Train
from distrl.compiler.plan.estimates import Estimate
from distrl.compiler.plan.experiment import Data, Experiment, Health
from distrl.compiler.plan.graph import data_of
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Part, Pool, ProcessSet
from distrl.compiler.plan.roles import ModelRole, Role

FORMAT_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class Plan:
    format_version: int = FORMAT_VERSION
    experiment: Experiment
    models: dict[str, Model]
    pools: dict[str, Pool]
    process_sets: dict[str, ProcessSet]
    data: dict[str, Data]
    roles: dict[str, Role]
    # One global order. Every process takes its own calls in this order, so no two wait on each other.
    calls: tuple[Call, ...]
    health: Health | None = None
    estimate: Estimate | None = None
    # The dotted keys that the spec sets itself. All others are defaults or inferred.
    written: tuple[str, ...] = field(default=(), compare=False)

    def model_of(self, role: str) -> Model:
        """A generator that syncs has its policy's source, since LoRA sends no frozen weight, and its own tokenizer."""
        own = self.models[self.model_roles[role].model]
        policy = next((call.source for call in self.calls if isinstance(call, Sync) and call.role == role), None)
        if policy is None or self.model_roles[role].following or (theirs := self.model_of(policy)).source == own.source:
            return own
        if own.tokenizer is None:
            own = replace(own, tokenizer=own.source, tokenizer_revision=own.revision)
        return replace(own, source=theirs.source, revision=theirs.revision, from_run=theirs.from_run, copy=theirs.copy)

    def as_trained(self, role: str) -> Model:
        """With the chat template of the data that the role trains on, where that has its own."""
        by_id = {call.id: call for call in self.calls}
        trained = (data_of(by_id, call.rows) for call in self.calls if isinstance(call, Train) and call.role == role)
        model = self.model_of(role)
        return next((encoding(model, self.data[it]) for it in trained if self.data[it].chat_template), model)

    @property
    def steps_overlap(self) -> bool:
        """With a lagged sync, the next step's sampling needs nothing of this step's training."""
        is_stale = any(isinstance(call, Train) and call.stale_samples for call in self.calls)
        return is_stale or any(map(self.streams, self.roles))

    def streams(self, generator: str) -> bool:
        return any(isinstance(call, Sync) and call.role == generator and call.stream for call in self.calls)

    @property
    def model_roles(self) -> dict[str, ModelRole]:
        return {name: role for name, role in self.roles.items() if isinstance(role, ModelRole)}

    @property
    def parts(self) -> dict[str, Part]:
        """Of all model roles, by name."""
        return {part.name: part for role in self.model_roles.values() for part in role.parts}


def encoding(model: Model, data: Data) -> Model:
    """The model as it reads this data."""
    return replace(model, chat_template=data.chat_template or model.chat_template)
