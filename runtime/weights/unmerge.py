"""Reads a generator's checkpoint from distrl 0.1, which merged LoRA into the weights, as adapters."""

from collections import defaultdict

import torch

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.weights.config import settled
from distrl.runtime.weights.initial import InitialWeights
from distrl.runtime.weights.shards import Shard
from distrl.runtime.weights.slices import DTYPES, TensorSlice, Views
from distrl.runtime.weights.storage import Reader
from distrl.runtime.weights.table import whole_modules


def recover_adapters(reader: Reader, model: Model, role: ModelRole, seed: int, targets: Views) -> None:
    """Merged weights less the source's are the adapters' product, up to rounding, and a low-rank SVD factors it."""
    assert role.lora is not None
    rank, scale = role.lora.rank, role.lora.alpha / role.lora.rank
    initial = InitialWeights(settled(model), role, seed)
    wanted = defaultdict(list)
    for slice_, tensor in targets:
        wanted[slice_.name].append((slice_, tensor))

    def change(shard: Shard) -> torch.Tensor:
        merged = torch.empty(shard.slice.size)
        reader.read_into([(shard.slice, merged)])
        merged -= initial.read(shard).to(DTYPES[role.dtype])
        return merged.T if shard.transposed else merged

    def fill(slice_: TensorSlice, values: torch.Tensor) -> None:
        for target, tensor in wanted[slice_.name]:
            if overlap := slice_.overlap(target):
                tensor[overlap.within(target)] = values[overlap.within(slice_)].to(tensor)

    for shards in whole_modules(model.architecture, role):
        if not (adapters := [shard for shard in shards if shard.is_adapter]):
            continue
        product = torch.cat([change(shard) for shard in shards if shard.parameter.endswith(".weight")])
        first, second = _factors(product / scale, rank)
        for shard in adapters:
            factor = first if shard.parameter.endswith(".lora_a") else second
            fill(shard.slice, factor[shard.row : shard.row + shard.rows])


def _factors(product: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # every rank must find the same factors
        left, values, right = torch.svd_lowrank(product, q=min(2 * rank, *product.shape))
    # A rank above the matrix's own size leaves columns over, and a negative padding cuts.
    first, second = (torch.nn.functional.pad(each, (0, rank - len(values))) for each in (right, left * values))
    return first.T, second
