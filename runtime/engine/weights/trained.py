"""A trained role's canonical tensors, rebuilt from its checkpoint one module at a time."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.engine.weights import storage
from distrl.runtime.engine.weights.boxes import Box
from distrl.runtime.engine.weights.checkpoint import joined_facts, require_shape
from distrl.runtime.engine.weights.initial import InitialWeights
from distrl.runtime.engine.weights.source import model_maths
from distrl.runtime.engine.weights.table import Piece, whole_modules
from distrl.runtime.errors import InputError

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
        for pieces in whole_modules(self._model.shape, self._role):
            yield from ((name, tensor.to(dtype)) for name, tensor in self._stored(pieces).items())

    def adapters(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Each adapted projection's name, and its A and B. Projections that Megatron fuses have the same A."""
        for pieces in whole_modules(self._model.shape, self._role):
            yield from self._adapters(pieces)

    def _adapters(self, pieces: list[Piece]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        firsts, seconds = ([it for it in pieces if it.parameter.endswith(end)] for end in (".lora_a", ".lora_b"))
        for first in self._stored(firsts).values():
            for name, second in self._stored(seconds).items():
                yield name.removesuffix(".lora_B.weight"), first, second

    def _merged(self, scale: float, dtype: torch.dtype) -> NamedTensors:
        initial = InitialWeights(self._model, self._role, model_maths(self._model), self._seed)
        trained = rounded = 0.0  # squared distances
        for pieces in whole_modules(self._model.shape, self._role):
            frozen = [piece for piece in pieces if not piece.is_adapter]
            tensors = _blanks(frozen)
            for piece in frozen:
                tensors[piece.box.name][piece.box.slices] = initial.read(piece)
            for name, first, second in self._adapters(pieces):
                change, weight = scale * second @ first, tensors[f"{name}.weight"]
                weight += change.T if pieces[0].transposed else change
                trained += float(change.square().sum())
                rounded += float((weight.to(dtype) - weight).square().sum())
            yield from ((name, tensor.to(dtype)) for name, tensor in tensors.items())
        if trained and (share := math.sqrt(rounded / trained)) > _MOST_ROUNDING:
            raise InputError(
                f"merged in {str(dtype).removeprefix('torch.')}, the weights would not be the trained model's: "
                f"rounding moves them {share:.0%} as far as training did. Leave out `--dtype`, or use `--adapter`"
            )

    def _stored(self, pieces: list[Piece]) -> dict[str, torch.Tensor]:
        tensors = _blanks(pieces)
        self._reader.read_into([(Box.whole(name, tuple(it.shape)), it) for name, it in tensors.items()])
        return tensors


def _blanks(pieces: list[Piece]) -> dict[str, torch.Tensor]:
    return {name: torch.empty(shape) for name, shape in {it.box.name: it.box.shape for it in pieces}.items()}
