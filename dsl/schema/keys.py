"""Which declarations there are, and which keys each schema has."""

from functools import cache
from typing import NamedTuple, get_args, get_origin

from distrl.dsl.schema.base import Schema
from distrl.dsl.schema.blocks import Cluster, Data, Experiment, Health, Model, Pool
from distrl.dsl.schema.forms import Form
from distrl.dsl.schema.roles import Critic, Environment, Generator, Policy, ReferenceRole, Reward, RewardModel, Worker
from distrl.dsl.values import written

DATA_KINDS = {
    "prompts": "What a generator completes.",
    "examples": "Text or conversations to imitate.",
    "pairs": "A chosen and a rejected completion of each prompt.",
    "random": "Seeded token sequences, usable as examples.",
}
ROLE_KINDS: dict[str, type[Schema]] = {
    "policy": Policy,
    "critic": Critic,
    "reference": ReferenceRole,
    "generator": Generator,
    "reward": Reward,
    "environment": Environment,
    "worker": Worker,
}
KINDS = {"data": tuple(DATA_KINDS), "role": tuple(ROLE_KINDS)}
UNNAMED = ("cluster", "health", "pipeline", "sweep")
BLOCKS: dict[str, type[Schema]] = {
    "experiment": Experiment,
    "model": Model,
    "cluster": Cluster,
    "pool": Pool,
    "data": Data,
    "health": Health,
}


class Key(NamedTuple):
    """A value has a `form`, and a nested block a `schema`.

    With `open`, it is a block whose keys the user names, each of that form, or one block of that schema per name.
    """

    name: str
    description: str
    required: bool
    default: str  # in words; empty where there is none
    form: Form | None
    schema: type[Schema] | None
    open: bool

    @property
    def is_block(self) -> bool:
        return self.open or self.schema is not None


def schema_of(keyword: str, kind: str | None, written_keys: set[str]) -> type[Schema] | None:
    if keyword != "role":
        return BLOCKS.get(keyword)
    if kind == "reward" and "model" in written_keys and not written_keys & {"function", "rule", "judge"}:
        return RewardModel
    return ROLE_KINDS.get(kind or "")


@cache
def keys_of(schema: type[Schema]) -> dict[str, Key]:
    keys = {}
    for attribute, field in schema.model_fields.items():
        is_open = get_origin(field.annotation) is dict
        held = get_args(field.annotation)[1] if is_open else field.annotation
        parts = (*field.metadata, held, *get_args(held))
        form = next((part for part in parts if isinstance(part, Form)), None)
        inner = next((part for part in parts if isinstance(part, type) and issubclass(part, Schema)), None)
        has_default = form and not is_open and not field.is_required() and field.default is not None
        default = field.title if field.title is not None else f"`{written(field.default)}`" if has_default else ""
        name = field.alias or attribute
        keys[name] = Key(name, field.description or "", field.is_required(), default, form, inner, is_open)
    return keys
