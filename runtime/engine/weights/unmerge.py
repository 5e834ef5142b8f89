"""Reads a generator's checkpoint from distrl 0.1, which merged LoRA into the weights, as adapters."""

from collections import defaultdict

import torch

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.engine.weights.boxes import Box
from distrl.runtime.engine.weights.holding import DTYPES
from distrl.runtime.engine.weights.initial import InitialWeights
from distrl.runtime.engine.weights.source import model_maths
from distrl.runtime.engine.weights.storage import Reader, Shards
from distrl.runtime.engine.weights.table import Piece, whole_modules


def recover_adapters(reader: Reader, model: Model, role: ModelRole, seed: int, targets: Shards) -> None:
    """Merged weights less the source's are the adapters' product, up to rounding, and a low-rank SVD factors it."""
    assert role.lora is not None
    rank, scale = role.lora.rank, role.lora.alpha / role.lora.rank
    initial = InitialWeights(model, role, model_maths(model), seed)
    wanted = defaultdict(list)
    for box, tensor in targets:
        wanted[box.name].append((box, tensor))

    def change(piece: Piece) -> torch.Tensor:
        merged = torch.empty(piece.box.size)
        reader.read_into([(piece.box, merged)])
        merged -= initial.read(piece).to(DTYPES[role.dtype])
        return merged.T if piece.transposed else merged

    def fill(box: Box, values: torch.Tensor) -> None:
        for target, tensor in wanted[box.name]:
            if overlap := box.overlap(target):
                tensor[overlap.within(target)] = values[overlap.within(box)].to(tensor)

    for pieces in whole_modules(model.shape, role):
        if not (adapters := [piece for piece in pieces if piece.is_adapter]):
            continue
        product = torch.cat([change(piece) for piece in pieces if piece.parameter.endswith(".weight")])
        first, second = _factors(product / scale, rank)
        for piece in adapters:
            factor = first if piece.parameter.endswith(".lora_a") else second
            fill(piece.box, factor[piece.row : piece.row + piece.rows])


def _factors(product: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # every rank must find the same factors
        left, values, right = torch.svd_lowrank(product, q=min(2 * rank, *product.shape))
    # A rank above the matrix's own size leaves columns over, and a negative padding cuts.
    first, second = (torch.nn.functional.pad(each, (0, rank - len(values))) for each in (right, left * values))
    return first.T, second
