"""Megatron's DDP and optimizer, with a step in three parts: gradients, their norm, and the update."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from distrl.compiler.plan.roles import Training
from distrl.runtime.engine.megatron.host_adam import HostAdam
from distrl.runtime.engine.megatron.masters import MOMENTS, Master, masters_of
from distrl.runtime.engine.megatron.muon import Muon
from distrl.runtime.engine.megatron.replicas import Replicated
from distrl.runtime.engine.parking import Parking
from distrl.runtime.errors import NonFiniteError
from distrl.runtime.weights.shards import Shard

# Every overflow costs an update, and runs are short, so the scale starts low and grows soon.
_FIRST_LOSS_SCALE = 2.0**12
_STEPS_TO_DOUBLE = 100
_LEAST_LOSS_SCALE = 1.0
# A longer fp32 sum of squares loses digits, and the norm would then depend on how tensors are sharded.
_SUM_LENGTH = 4096


class Optimization:
    def __init__(
        self,
        modules: Sequence[Any],
        config: Any,
        training: Training,
        device: torch.device,
        load: Callable[[], None],
        matrices: Callable[[], list[tuple[Shard, Tensor]]],
    ) -> None:
        """`load` fills the weights, once they lie where they will stay. `matrices` gives Muon's."""
        self._settings, self._fp16, self._device = training.optimizer, config.fp16, device
        reduction = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=training.overlap_grad_reduce,
            use_distributed_optimizer=training.distributed_optimizer,
            overlap_param_gather=training.distributed_optimizer and training.overlap_grad_reduce,
        )
        self.chunks = [Replicated(config, reduction, module) for module in modules]
        load()
        self._gradient_parking, self._state_parking = Parking(device, keep=False), Parking(device)
        self._link = torch.cuda.Stream() if device.type == "cuda" else None
        offloads = "optimizer" in training.offload and device.type == "cuda"
        if offloads:  # Megatron makes the masters on the device, where they take the gradients' room
            self._gradient_parking.park(self._gradients())
        settings = megatron_optimizer.OptimizerConfig(
            lr=self._settings.lr,
            weight_decay=self._settings.weight_decay,
            adam_beta1=self._settings.betas[0],
            adam_beta2=self._settings.betas[1],
            adam_eps=self._settings.eps,
            fp16=config.fp16,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=training.distributed_optimizer,
            initial_loss_scale=_FIRST_LOSS_SCALE,
            min_loss_scale=_LEAST_LOSS_SCALE,
            loss_scale_window=_STEPS_TO_DOUBLE,
            hysteresis=1,
        )
        self.optimizer = megatron_optimizer.get_megatron_optimizer(settings, self.chunks)
        self._parts = self.optimizer.chained_optimizers  # for the dense parameters, and for the experts'
        self._adams = [part.optimizer for part in self._parts if part.optimizer is not None]
        for adam in self._adams:
            for group in adam.param_groups:
                # Megatron leaves `wd_mult`, which spares norms and biases, to its learning-rate scheduler.
                group.update(fused=True, weight_decay=self._settings.weight_decay * group["wd_mult"])
        masters = [each for part in self._parts for each in masters_of(part)]
        self._on_host = HostAdam(masters, device) if offloads else None
        self._gradient_parking.wake()
        self._masters = self._on_host.masters if self._on_host else [master for _, master in masters]
        self._muon = Muon(matrices(), self._masters, device) if training.uses_muon else None
        self._norm: float | None = None
        self._loss_scale = 1.0  # of the present gradients

        no_sync = [chunk.no_sync for chunk in self.chunks]
        config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        config.grad_scale_func = self.optimizer.scale_loss if config.fp16 else None
        # The loss arrives normalised, so Megatron gets no token count to divide by.
        config.finalize_model_grads_func = lambda chunks, _, **options: finalize_model_grads(chunks, None, **options)

    def zero_gradients(self) -> None:
        self._norm = None
        self._gradient_parking.wake()
        if self._link:
            self._state_parking.prefetch(self._link)
        self.optimizer.zero_grad()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()

    def gradient_norm(self) -> float:
        if self._norm is None:
            self._loss_scale = self.optimizer.get_loss_scale().item() if self._fp16 else 1.0
            # This also divides by the loss scale, so it must happen once.
            overflowed = self.optimizer.prepare_grads()
            squares = sum(self._squares(part) for part in self._parts)
            self._norm = math.inf if overflowed else math.sqrt(squares)
        return self._norm

    def apply(self, norm: float, lr: float) -> bool:
        self.gradient_norm()
        if not math.isfinite(norm):
            self._survive_overflow(norm)
            return False
        excess = (norm + 1e-6) / self._settings.clip if self._settings.clip else 0.0
        # The fused kernel divides by this as it reads the gradients, which saves a pass over them.
        scale = torch.full((), excess, device=self._device) if excess > 1 else None
        for adam in self._adams:
            adam.grad_scale = scale
            for group in adam.param_groups:
                group["lr"] = lr
        self._wake_state()
        if self._muon:
            self._muon.step(lr, self._settings.weight_decay, scale)
        if self._on_host:
            self._on_host.step(scale)
            for chunk in self.chunks:
                if chunk.ddp_config.use_distributed_optimizer and not chunk.ddp_config.overlap_param_gather:
                    chunk.start_param_sync()
        else:
            self.optimizer.step_with_ready_grads()
        self._check_weights(lr)
        for chunk in self.chunks:
            chunk.start_gathering()
        return True

    def finish_gathering(self) -> None:
        for chunk in self.chunks:
            chunk.finish_gathering()

    def masters(self) -> list[Master]:
        """With their moments, to be read or written."""
        self._wake_state()
        for master in self._masters:
            if not master.state:
                # As AdamW would at its first step. Each parameter needs a count of its own, since each adds to it.
                master.state["step"] = torch.zeros((), device=self._device)
                master.state.update({name: torch.zeros_like(master.values) for name in MOMENTS})
        return self._masters

    def park(self, with_state: bool) -> None:
        self._gradient_parking.park(self._gradients())
        if with_state and not self._on_host:
            # In fp32 the masters are the weights themselves.
            copies = [each.values for each in self._masters if each.parameter.dtype != torch.float32]
            moments = [moment for each in self._masters for moment in each.moments.values()]
            self._state_parking.park(copies + moments)

    def _wake_state(self) -> None:
        self._state_parking.wake()
        self._state_parking.changed = True

    def _gradients(self) -> list[Tensor]:
        return [buffer.grad_data for chunk in self.chunks for buffer in chunk.buffers + chunk.expert_parallel_buffers]

    def _squares(self, part: Any) -> float:
        norms = [torch.zeros(1, device=self._device)]
        for gradient in part.get_main_grads_for_grad_norm():
            flat = gradient.view(-1)
            whole = len(flat) - len(flat) % _SUM_LENGTH
            norms += [torch.linalg.vector_norm(flat[:whole].view(-1, _SUM_LENGTH), dim=1), flat[whole:].norm()[None]]
        total = torch.cat(norms).double().square().sum()
        dist.all_reduce(total, group=part.get_grad_stats_parallel_group())
        return total.item()

    def _check_weights(self, lr: float) -> None:
        """Finite gradients can still take a weight past its dtype, and a run's last update has no later loss."""
        extremes = [extreme for master in self._masters for extreme in torch.aminmax(master.weights)]
        broken = (~torch.stack(extremes).isfinite()).sum() if extremes else torch.tensor(0, device=self._device)
        dist.all_reduce(broken)  # each rank has looked at its own share
        if int(broken) > 0:
            raise NonFiniteError(
                f"the update left weights that are not finite; check the optimizer's `lr` ({lr:g}) and `eps`"
            )

    def _survive_overflow(self, norm: float) -> None:
        if not self._fp16:
            raise NonFiniteError(
                f"the gradient norm is {norm}, so the update was not applied; check the loss and its inputs"
            )
        if self._loss_scale <= _LEAST_LOSS_SCALE:
            raise NonFiniteError(
                f"the gradient is not finite even at a loss scale of {self._loss_scale:g}, after updates were skipped "
                "to lower it; check the loss and its inputs, or use bf16"
            )
        # Only the part that overflowed has lowered its scale, but one scale multiplies the loss.
        lowest = min((part.grad_scaler.state_dict() for part in self._parts), key=lambda state: state["scale"].item())
        for part in self._parts:
            part.grad_scaler.load_state_dict(lowest)
