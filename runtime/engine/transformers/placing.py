"""Gives a skeleton its memory and its values: whole on every rank, or cut over the dp ranks by FSDP2."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from distrl.compiler.plan.model import Model
from distrl.runtime import progress
from distrl.runtime.engine.transformers.network import Network
from distrl.runtime.errors import InputError
from distrl.runtime.weights.slices import DTYPES
from distrl.runtime.weights.transformers.skeleton import Skeleton, whole
from distrl.runtime.weights.transformers.source import Source


def local(tensor: Tensor) -> Tensor:
    """This rank's part, with at least one axis. Writing to it changes the tensor."""
    tensor = tensor.detach()
    part = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return part if part.dim() else part[None]


def load(network: Network, model: Model, seed: int, device: torch.device) -> dict[str, nn.Parameter]:
    """A rank reads only its own slices, unless transformers joins or cuts the stored tensors."""
    skeleton, rank = network.skeleton, dist.get_rank()
    source = Source(model, skeleton)
    _move_buffers(skeleton, device)
    dtypes = {name: skeleton.module.get_parameter(name).dtype for name in skeleton.held}
    for name in skeleton.held:
        if not skeleton.is_sharded(name):
            blank = skeleton.module.get_parameter(name)
            _fill(blank, torch.empty_like(blank, device=device))
    if skeleton.role.shards_weights:
        _shard(network, device)
    parameters = {name: skeleton.module.get_parameter(name) for name in skeleton.held}
    for name, parameter in parameters.items():
        progress.advance()
        if (slice_ := skeleton.slice_at(name, rank)).count:
            local(parameter).copy_(source.initial(slice_, dtypes[name], seed))
    for name, buffer in skeleton.buffers().items():
        if source.has(name):
            local(buffer).copy_(source.read(whole(name, buffer)))
    for name, buffer in skeleton.decoder.named_buffers():
        if buffer.is_floating_point() and buffer.isnan().any():
            raise InputError(f"neither the weights of {model.source} nor transformers give a value to `{name}`")
    return parameters


def share(skeleton: Skeleton, owner: Skeleton) -> dict[str, nn.Parameter]:
    """Uses the tensors of a colocated role."""
    parameters = {name: skeleton.module.get_parameter(name) for name in skeleton.held}
    for name, parameter in parameters.items():
        _fill(parameter, owner.module.get_parameter(name).detach())
    for name, buffer in owner.module.named_buffers(remove_duplicate=False):
        path, _, own = name.rpartition(".")
        setattr(skeleton.module.get_submodule(path), own, buffer)
    return parameters


def _fill(parameter: Tensor, values: Tensor) -> None:
    """In place, so that tied names stay one parameter."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


def _move_buffers(skeleton: Skeleton, device: torch.device) -> None:
    for module in skeleton.decoder.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device))


def _shard(network: Network, device: torch.device) -> None:
    """A trained shard is its own fp32 master. FSDP2 rounds it as it gathers, and sums gradients in fp32."""
    skeleton = network.skeleton
    sharded = {name for name in skeleton.held if skeleton.is_sharded(name)}
    others = {it for name, it in skeleton.module.named_parameters() if name not in sharded}
    for name in sharded:
        if (blank := skeleton.module.get_parameter(name)).requires_grad:
            blank.data = blank.data.float()
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
    precision = MixedPrecisionPolicy(DTYPES[skeleton.role.dtype], torch.float32, cast_forward_inputs=False)
    # A parameter that two layers share must belong to the root.
    uses = [parameter for _, parameter in skeleton.module.named_parameters(remove_duplicate=False)]
    tied = {parameter for parameter in set(uses) if sum(parameter is each for each in uses) > 1}
    for layer in skeleton.layers:
        if tied.isdisjoint(layer.parameters()):
            fully_shard(layer, mesh=mesh, mp_policy=precision, ignored_params=others)
    fully_shard(network, mesh=mesh, mp_policy=precision, ignored_params=others, reshard_after_forward=False)
    for module in network.modules():
        if isinstance(module, FSDPModule):
            # The loss arrives normalised. A rank whose tokens miss an expert still joins in that expert's sum.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            module.set_reduce_scatter_unused_params(True, recurse=False)
    for name in sharded:
        blank = skeleton.module.get_parameter(name)
        _fill(blank, torch.empty_like(blank, device=device))
