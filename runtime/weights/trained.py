"""A trained role's canonical tensors, rebuilt from its checkpoint one module at a time."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.errors import InputError
from distrl.runtime.weights import storage
from distrl.runtime.weights.checkpoint import joined_facts, require_shape
from distrl.runtime.weights.config import settled
from distrl.runtime.weights.initial import InitialWeights
from distrl.runtime.weights.shards import Shard
from distrl.runtime.weights.slices import TensorSlice
from distrl.runtime.weights.table import changing, frozen, whole_modules

NamedTensors = Iterator[tuple[str, torch.Tensor]]

# The most that rounding may move merged weights, as a share of the distance that training moved them.
_MOST_ROUNDING = 0.1


class TrainedWeights:
    def __init__(self, folders: Sequence[Path], role: ModelRole, model: Model) -> None:
        facts = joined_facts(folders, [storage.read_manifest(each) for each in folders])
        require_shape(folders[0], facts, model.shape)
        self._reader, self._role, self._model, self._seed = storage.Reader(*folders), role, model, facts["seed"]

    def whole(self, dtype: torch.dtype) -> NamedTensors:
        """Every tensor of the model, with LoRA merged."""
        if self._role.lora:
            yield from self._merged(self._role.lora.alpha / self._role.lora.rank, dtype)
            return
        for shards in whole_modules(self._model.architecture, self._role):
            yield from ((name, it.to(dtype)) for name, it in self._stored(changing(self._role, shards)).items())
            yield from self._fixed(shards)

    def adapters(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Each adapted projection's name, and its A and B. Projections that Megatron fuses have the same A."""
        for shards in whole_modules(self._model.architecture, self._role):
            yield from self._adapters(shards)

    def _adapters(self, shards: list[Shard]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        firsts, seconds = ([it for it in shards if it.parameter.endswith(end)] for end in (".lora_a", ".lora_b"))
        for first in self._stored(firsts).values():
            for name, second in self._stored(seconds).items():
                if self._role.lora and self._role.lora.adapts(module := name.removesuffix(".lora_B.weight")):
                    yield module, first, second

    def _merged(self, scale: float, dtype: torch.dtype) -> NamedTensors:
        trained = rounded = 0.0  # squared distances
        for shards in whole_modules(self._model.architecture, self._role):
            tensors = _blanks(beneath := frozen(self._role, shards))
            for shard in beneath:
                tensors[shard.slice.name][shard.slice.index] = self._initial.read(shard)
            for name, first, second in self._adapters(shards):
                change, weight = scale * second @ first, tensors[f"{name}.weight"]
                weight += change.T if shards[0].transposed else change
                trained += float(change.square().sum())
                rounded += float((weight.to(dtype) - weight).square().sum())
            yield from ((name, tensor.to(dtype)) for name, tensor in tensors.items())
            yield from self._fixed(shards)
        require_faithful_merge(trained, rounded, dtype)

    @cached_property
    def _initial(self) -> InitialWeights:
        return InitialWeights(settled(self._model), self._role, self._seed)

    def _fixed(self, shards: list[Shard]) -> NamedTensors:
        return ((shard.slice.name, self._initial.read(shard)) for shard in shards if shard.is_fixed)

    def _stored(self, shards: list[Shard]) -> dict[str, torch.Tensor]:
        tensors = _blanks(shards)
        self._reader.read_into([(TensorSlice.whole(name, tuple(it.shape)), it) for name, it in tensors.items()])
        return tensors


def require_faithful_merge(trained: float, rounded: float, dtype: torch.dtype) -> None:
    """Takes the squared distances that training and rounding moved the weights."""
    if trained and (share := math.sqrt(rounded / trained)) > _MOST_ROUNDING:
        raise InputError(
            f"merged in {str(dtype).removeprefix('torch.')}, the weights would not be the trained model's: "
            f"rounding moves them {share:.0%} as far as training did. Leave out `--dtype`, or use `--adapter`"
        )


def _blanks(shards: list[Shard]) -> dict[str, torch.Tensor]:
    return {name: torch.empty(shape) for name, shape in {it.slice.name: it.slice.shape for it in shards}.items()}
