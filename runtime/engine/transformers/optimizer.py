"""AdamW on fp32 masters, with a step in three parts: gradients, their norm, and the update."""

import math
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distrl.compiler.plan.roles import Optimizer
from distrl.runtime.engine.parking import Parking
from distrl.runtime.engine.transformers.placing import local
from distrl.runtime.errors import NonFiniteError
from distrl.runtime.weights.slices import TensorSlice, Views
from distrl.runtime.weights.transformers.skeleton import Skeleton

_MOMENTS = ("exp_avg", "exp_avg_sq")
# A longer fp32 sum of squares loses digits, and the norm would then depend on how tensors are sharded.
_SUM_LENGTH = 4096
_ALIGNMENT = 16  # values, between the starts of gradients in their buffer


@dataclass(frozen=True)
class _Master:
    slice: TensorSlice
    parameter: nn.Parameter
    values: Tensor  # in fp32; the parameter itself, unless that is whole and in 16 bits
    is_sharded: bool
    decays: bool


class Optimization:
    def __init__(
        self, skeleton: Skeleton, parameters: dict[str, nn.Parameter], settings: Optimizer, device: torch.device
    ) -> None:
        self._settings, self._device, rank = settings, device, dist.get_rank()
        self._parameters = {name: it for name, it in parameters.items() if it.requires_grad}
        self._masters = [
            _Master(slice_, it, local(it).float(), skeleton.is_sharded(name), _decays(skeleton, name, it))
            for name, it in self._parameters.items()
            if (slice_ := skeleton.slice_at(name, rank)).count
        ]
        # The gradients of whole parameters are summed in one buffer, which is reduced after the last micro-batch.
        whole = [each.parameter for each in self._masters if not each.is_sharded]
        sizes = [each.numel() + -each.numel() % _ALIGNMENT for each in whole]
        self._sums = torch.zeros(sum(sizes), device=device)
        for parameter, total in zip(whole, self._sums.split(sizes) if sizes else (), strict=True):
            vars(parameter)["main_grad"] = total[: parameter.numel()].view(parameter.shape)
            parameter.register_post_accumulate_grad_hook(_add_to_sum)
        groups = [
            {"params": [each.values for each in self._masters if each.decays == decays], "weight_decay": decay}
            for decays, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        self._adam = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)
        self.updates = 0
        self._gradient_parking, self._state_parking = Parking(device, keep=False), Parking(device)

    def zero_gradients(self) -> None:
        self._drop_gradients()
        self._gradient_parking.wake()
        self._sums.zero_()

    def finish_gradients(self) -> None:
        if dist.get_world_size() > 1 and len(self._sums):
            dist.all_reduce(self._sums)
        for each in self._masters:
            total = each.parameter.grad if each.is_sharded else vars(each.parameter)["main_grad"]
            each.values.grad = torch.zeros_like(each.values) if total is None else local(total)

    def gradient_norm(self) -> float:
        shards = [each.values.grad for each in self._masters if each.is_sharded and each.values.grad is not None]
        norms = [torch.zeros(1, device=self._device)]
        for gradient in shards + [self._sums] * (dist.get_rank() == 0):
            flat = gradient.view(-1)
            cut = len(flat) - len(flat) % _SUM_LENGTH
            norms += [torch.linalg.vector_norm(flat[:cut].view(-1, _SUM_LENGTH), dim=1), flat[cut:].norm()[None]]
        total = torch.cat(norms).double().square().sum()
        dist.all_reduce(total)
        return math.sqrt(total)

    def apply(self, norm: float, lr: float) -> None:
        if not math.isfinite(norm):
            raise NonFiniteError(
                f"the gradient norm is {norm}, so the update was not applied; check the loss and its inputs"
            )
        excess = (norm + 1e-6) / self._settings.clip if self._settings.clip else 0.0
        # The fused kernel divides by this as it reads the gradients, which saves a pass over them.
        vars(self._adam)["grad_scale"] = torch.full((), excess, device=self._device) if excess > 1 else None
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._wake_state()
        self._adam.step()
        self.updates += 1
        self.publish()
        self._drop_gradients()
        extremes = [end for each in self._masters for end in torch.aminmax(local(each.parameter))]
        broken = (~torch.stack([torch.zeros((), device=self._device), *extremes]).isfinite()).sum()
        dist.all_reduce(broken)
        if int(broken):
            raise NonFiniteError(
                f"the update left weights that are not finite; check the optimizer's `lr` ({lr:g}) and `eps`"
            )

    def publish(self) -> None:
        """Rounds the masters into the weights that the model computes with."""
        for each in self._masters:
            if each.parameter.dtype != torch.float32:
                local(each.parameter).copy_(each.values)

    def views(self) -> Views:
        """Under a tensor's own name its master, and under `optimizer.MOMENT.NAME` its moments."""
        self._wake_state()
        views = []
        for each in self._masters:
            if not (state := self._adam.state[each.values]):  # as AdamW would at its first step
                state["step"] = torch.zeros((), device=self._device)
                state.update({name: torch.zeros_like(each.values) for name in _MOMENTS})
            views.append((each.slice, each.values))
            views += [(replace(each.slice, name=f"optimizer.{it}.{each.slice.name}"), state[it]) for it in _MOMENTS]
        return views

    def resume_at(self, updates: int) -> None:
        """After the views were written to."""
        self.updates = updates
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        self.publish()

    def park(self, with_state: bool) -> None:
        self._drop_gradients()
        self._gradient_parking.park([self._sums])
        if with_state:
            copies = [each.values for each in self._masters if each.parameter.dtype != torch.float32]
            self._state_parking.park(copies + [state[name] for state in self._adam.state.values() for name in _MOMENTS])

    def _wake_state(self) -> None:
        self._state_parking.wake()
        self._state_parking.changed = True

    def _drop_gradients(self) -> None:
        for tensor in (*self._parameters.values(), *(each.values for each in self._masters)):
            tensor.grad = None


def _add_to_sum(parameter: Tensor) -> None:
    if parameter.grad is not None:
        vars(parameter)["main_grad"].add_(parameter.grad)
        parameter.grad = None


def _decays(skeleton: Skeleton, name: str, parameter: Tensor) -> bool:
    """Some norms and biases have a row for each head or expert."""
    path, _, own = name.rpartition(".")
    is_norm = "norm" in type(skeleton.module.get_submodule(path)).__name__.lower()
    return parameter.dim() > 1 and not (is_norm or own.endswith("bias"))
