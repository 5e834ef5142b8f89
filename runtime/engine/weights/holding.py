"""A rank's parameters, seen through the table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from distrl.runtime.engine.weights.boxes import Box
from distrl.runtime.engine.weights.table import Piece, pieces_of, seat_of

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


def held_pieces(engine: "Engine") -> list[Piece]:
    return pieces_of(engine.model.shape, engine.role, engine.part, seat_of(engine.part.parallel, engine.rank))


def view(tensors: Tensors, piece: Piece, box: Box | None = None) -> torch.Tensor:
    """The piece, or a box inside it, as the canonical tensor has it. Writing to it changes the parameter."""
    rows = tensors[piece.chunk, piece.parameter].detach()[piece.row : piece.row + piece.rows]
    canonical = rows.T if piece.transposed else rows
    return canonical if box is None else canonical[box.within(piece.box)]
