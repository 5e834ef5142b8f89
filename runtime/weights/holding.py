"""A rank's parameters, seen through the table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from distrl.runtime.weights.slices import TensorSlice
from distrl.runtime.weights.table import Shard, coordinate_of, shards_of

if TYPE_CHECKING:
    from distrl.runtime.engine.engine import Engine

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# By the chunk's index and the parameter's name.
Tensors = Mapping[tuple[int, str], torch.Tensor]


def parameters_of(engine: "Engine") -> Tensors:
    return {
        (index, name): parameter
        for index, (_, module) in enumerate(engine.chunks)
        for name, parameter in module.named_parameters(remove_duplicate=False)
    }


def held_shards(engine: "Engine") -> list[Shard]:
    return shards_of(engine.model.shape, engine.role, engine.part, coordinate_of(engine.part.parallel, engine.rank))


def view(tensors: Tensors, shard: Shard, slice_: TensorSlice | None = None) -> torch.Tensor:
    """The shard, or a slice inside it, as the canonical tensor has it. Writing to it changes the parameter."""
    rows = tensors[shard.chunk, shard.parameter].detach()[shard.row : shard.row + shard.rows]
    canonical = rows.T if shard.transposed else rows
    return canonical if slice_ is None else canonical[slice_.within(shard.slice)]
