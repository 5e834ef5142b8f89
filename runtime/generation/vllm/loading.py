"""Hands vLLM whole tensors, which a replica's ranks keep between them on their hosts."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_tp_group
from vllm.lora.request import LoRARequest

from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import Lora, ModelRole
from distrl.runtime import progress
from distrl.runtime.errors import RunError
from distrl.runtime.generation.vllm import compat
from distrl.runtime.weights.config import settled
from distrl.runtime.weights.initial import InitialWeights
from distrl.runtime.weights.layouts import Selection, layout_of, selected_tensors, slices_of, sync_dtype
from distrl.runtime.weights.slices import Views, on_host
from distrl.runtime.weights.table import lora_pairs, whole_shards
from distrl.runtime.weights.transformers.skeleton import Skeleton
from distrl.runtime.weights.transformers.source import Source

NamedTensors = Iterator[tuple[str, torch.Tensor]]

ADAPTER = LoRARequest("policy", 1, "in memory")


class HostWeights:
    """A rank's share of some of the model's tensors."""

    def __init__(self, model: Model, role: ModelRole, select: Selection) -> None:
        layout, self._dtype = layout_of(model, role, select), sync_dtype(model, role)
        self.views: Views = on_host(slices_of(layout, dist.get_rank()), self._dtype)
        keepers = {tensor: ranks[0] for ranks, tensors in layout.items() for tensor in tensors}
        self._keepers = [(tensor, keepers[tensor]) for tensor in selected_tensors(model, role, select)]
        self._source = transformers_source(model, role) if model.architecture.on_transformers else None

    def gathered(self, device: torch.device) -> NamedTensors:
        """Collective over the replica. Each tensor is on the device only until the next is taken."""
        return self._source.published(self._whole(device)) if self._source else self._whole(device)

    def _whole(self, device: torch.device) -> NamedTensors:
        own, group = dict(self.views), get_tp_group()
        for tensor, keeper in self._keepers:
            progress.advance()
            if keeper == group.rank_in_group:
                values = own[tensor].to(device)
            else:
                values = torch.empty(tensor.size, dtype=self._dtype, device=device)
            yield tensor.name, group.broadcast(values, keeper)


def transformers_source(model: Model, role: ModelRole) -> Source:
    """vLLM reads tensors as they are published, which is not always as transformers holds them."""
    return Source(model, Skeleton(model, role))


def fixed_weights(model: Model, role: ModelRole) -> NamedTensors:
    """No sync carries them, and a 16-bit one would round them."""
    if model.architecture.on_transformers:
        yield from transformers_source(model, role).fixed()
    elif shards := [shard for shard in whole_shards(model.architecture, role) if shard.is_fixed]:
        initial = InitialWeights(settled(model), role, seed=0)  # without a source they are zeros
        yield from ((shard.slice.name, initial.read(shard)) for shard in shards)


def load_model(engine: Any, tensors: NamedTensors, device: torch.device, verify: bool) -> None:
    """vLLM does not notice a missing part of a fused matrix, so `verify` fills the model with NaN and looks after."""
    (model,) = engine.apply_model(lambda model: model)
    engine.collective_rpc("start_weight_update")
    if verify:
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
    if not hasattr(model, "language_model"):  # vLLM was given the text model without its wrapper
        tensors = ((_unwrapped(name), tensor) for name, tensor in tensors)
    engine.collective_rpc("update_weights", args=({"weights": tensors},))
    if verify:
        _check_filled(model)
    engine.collective_rpc("finish_weight_update")
    if device.type == "cpu":
        compat.repack_cpu_experts(model)


def _unwrapped(name: str) -> str:
    return name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)


def _check_filled(model: torch.nn.Module) -> None:
    padding = compat.padding_of(model)
    for name, parameter in model.named_parameters():
        if parameter.data.amax().isnan():
            unfilled = parameter.data.isnan()
            if unfilled.count_nonzero() > padding.get(name, 0):
                raise RunError(f"the weights that vLLM was given leave out some of its `{name}`")
            parameter.data.masked_fill_(unfilled, 0)


def load_adapter(engine: Any, tensors: NamedTensors, architecture: Architecture, role: ModelRole, lora: Lora) -> None:
    """They stay apart from the weights, which in 16 bits would round most of their product away."""
    values = {name: tensor.to("cpu") for name, tensor in tensors}
    # vLLM scales its B in place, and has an A for each of the projections that share one here.
    named = {
        f"base_model.model.{module}.lora_{letter}.weight": values[name].clone()
        for module, *names in lora_pairs(architecture, role)
        for letter, name in zip("AB", names, strict=True)
    }
    targets = sorted({name.split(".")[-3] for name in named})
    config = {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": targets}
    compat.add_adapter_from_memory(engine, ADAPTER, named, config)
