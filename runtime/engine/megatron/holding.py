"""A rank's parameters, seen through the table."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Chunk, Part
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.engine.megatron.model import Transformer
from distrl.runtime.weights.shards import Shard
from distrl.runtime.weights.slices import Views
from distrl.runtime.weights.table import changing, coordinate_of, frozen, shards_of

# By the chunk's index and the parameter's name.
Tensors = Mapping[tuple[int, str], torch.Tensor]


class Holder(Protocol):
    """What loading and saving need of an engine."""

    role: ModelRole
    model: Model
    architecture: Architecture
    part: Part
    rank: int
    device: torch.device
    dtype: torch.dtype
    chunks: list[tuple[Chunk, Transformer]]

    @property
    def optimizer(self) -> Any: ...

    def masters(self) -> Any: ...

    def active(self) -> AbstractContextManager[None]: ...

    def wake(self, to_write: bool = ..., /) -> None: ...


def parameters_of(engine: Holder) -> Tensors:
    return {
        (index, name): parameter
        for index, (_, module) in enumerate(engine.chunks)
        for name, parameter in (*module.named_parameters(remove_duplicate=False), *module.named_buffers())
    }


def held_shards(engine: Holder) -> list[Shard]:
    return shards_of(engine.architecture, engine.role, engine.part, coordinate_of(engine.part.parallel, engine.rank))


def view(tensors: Tensors, shard: Shard) -> torch.Tensor:
    """The shard as the canonical tensor has it. Writing to it changes the parameter."""
    rows = tensors[shard.chunk, shard.parameter].detach()[shard.row : shard.row + shard.rows]
    return rows.T if shard.transposed else rows


def views_of(engine: Holder, shards: list[Shard], to_write: bool = True) -> Views:
    """It wakes a parked engine, and they are valid until that parks again."""
    engine.wake(to_write)
    parameters = parameters_of(engine)
    return [(shard.slice, view(parameters, shard)) for shard in shards]


def changing_weights(engine: Holder, to_write: bool = True) -> Views:
    return views_of(engine, changing(engine.role, held_shards(engine)), to_write)


def frozen_weights(engine: Holder) -> Views:
    return views_of(engine, frozen(engine.role, held_shards(engine)), to_write=False)


def layers_matrices(engine: Holder) -> list[tuple[Shard, torch.Tensor]]:
    """The trained ones, each with its parameter. Embeddings and heads are outside the layers."""
    parameters, trained = parameters_of(engine), changing(engine.role, held_shards(engine))
    inside = (it for it in trained if len(it.slice.shape) == 2 and it.parameter.startswith("decoder.layers."))
    return [(shard, parameters[shard.chunk, shard.parameter]) for shard in inside]


def mask_adapters(engine: Holder) -> None:
    """Megatron fuses projections, of which only some may be targets, so all have adapters and the others stay zero."""
    lora, masks = engine.role.lora, dict[Any, torch.Tensor]()
    for shard in held_shards(engine) if lora and lora.targets else ():
        if lora and shard.parameter.endswith(".lora_b") and not lora.adapts(shard.slice.name.rsplit(".", 2)[0]):
            module: Any = engine.chunks[shard.chunk][1].get_submodule(shard.parameter.rpartition(".")[0])
            masks.setdefault(module, torch.ones(len(module.lora_b), 1))[shard.row : shard.row + shard.rows] = 0
    for module, mask in masks.items():
        module.lora_rows = mask.to(engine.device, engine.dtype)
