"""The values that a role starts from: its source's, or seeded random ones that no layout changes."""

import hashlib
from dataclasses import replace

import torch

from distrl.compiler.families.names import SCALAR_HEAD
from distrl.compiler.families.registry import names_of
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.errors import InputError
from distrl.runtime.hub import source_of
from distrl.runtime.weights.pretrained import Pretrained, StoredTensors
from distrl.runtime.weights.shards import Shard, Start
from distrl.runtime.weights.slices import DTYPES, TensorSlice
from distrl.runtime.weights.table import has_scalar_head

# Rows are drawn in bands with a seed each, so that a rank draws little more than it holds.
_BAND = 128


class InitialWeights:
    def __init__(self, model: Model, role: ModelRole, seed: int) -> None:
        """`model` is settled."""
        repository = source_of(model)
        self._source = Pretrained(repository) if repository else None
        self._names = names_of(model.architecture)
        self._tied = model.shape.tied and not has_scalar_head(role)
        self._role, self._std, self._seed = role, model.architecture.init_std, seed
        self._dtype = DTYPES[(role.generation and role.generation.policy_dtype) or role.dtype]

    def read(self, shard: Shard) -> torch.Tensor:
        """The values as the role holds them, or as its policy does."""
        slice_, source, dtype = shard.slice, self._source, torch.float32 if shard.is_fixed else self._dtype
        if source is None or shard.is_adapter or (slice_.name == SCALAR_HEAD and head_is_fresh(source, self._role)):
            return draw(slice_, shard.start, self._std, self._seed).to(dtype)
        values = source.read(slice_, more_rows=slice_.name == self._names.positions)
        if self._tied and slice_.name == self._names.embedding:
            self._require_equal_head(source, slice_, values)
        return values.to(dtype)

    def _require_equal_head(self, source: Pretrained, slice_: TensorSlice, embedding: torch.Tensor) -> None:
        """transformers unties such a model. Here the plan has already given its head no tensor."""
        head = replace(slice_, name=self._names.head)
        if source.has(head.name) and not torch.equal(source.read(head).to(embedding.dtype), embedding):
            raise InputError(
                f"config.json of {source.name} ties the head to the embedding, but its `{head.name}` differs from "
                f"`{slice_.name}`. Set `tied = false` in the spec's model, which then loads both"
            )


def head_is_fresh(source: StoredTensors, role: ModelRole) -> bool:
    if source.has("score.bias") and source.read(TensorSlice.whole("score.bias", (1,))).any():
        raise InputError(f"the head of {source.name} has a bias (`score.bias`), which is not supported")
    if role.kind == "reward_model" and not source.has(SCALAR_HEAD):
        raise InputError(
            f"{source.name} is not a reward model: its weights have no `{SCALAR_HEAD}`, "
            "as those of a sequence classifier with one label do"
        )
    return not source.has(SCALAR_HEAD)


def draw(slice_: TensorSlice, start: Start, std: float, seed: int) -> torch.Tensor:
    if start in ("ones", "zeros"):
        return torch.full(slice_.size, float(start == "ones"))
    values = torch.empty(slice_.size)
    rows, columns = slice_.shape[0], slice_.shape[-1]
    for first in range(slice_.offset[0] // _BAND * _BAND, slice_.offset[0] + slice_.size[0], _BAND):
        band = TensorSlice.whole(slice_.name, slice_.shape).narrow(0, first, min(_BAND, rows - first))
        key = hashlib.blake2b(f"{seed}/{slice_.name}/{first}".encode(), digest_size=8).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(key))
        drawn = torch.empty(band.size)
        if start == "uniform":
            drawn.uniform_(-(columns**-0.5), columns**-0.5, generator=generator)
        else:
            drawn.normal_(0, std, generator=generator)
        if overlap := band.overlap(slice_):
            values[overlap.within(slice_)] = drawn[overlap.within(band)]
    return values
