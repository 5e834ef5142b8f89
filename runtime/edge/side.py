"""What the two sides' engines have in common."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from distrl.compiler.plan.edge_schedule import order, route
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Part
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.edge.channel import ActivationChannel
from distrl.runtime.edge.connection import Connection
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.engine.packed import PackedRows
from distrl.runtime.errors import RunError
from distrl.runtime.workers.spans import span


class Side(Engine):
    def __init__(
        self, whole: ModelRole, own: ModelRole, part: Part, model: Model, seed: int, device: torch.device
    ) -> None:
        """`own` is the role with this side's sizes."""
        if whole.edge is None or whole.edge.lags is None:
            raise RunError("the plan has no schedule for this role's edge; compile it again")
        super().__init__(own, model, seed, device, part=part)
        self.lags, self._stages = whole.edge.lags, whole.parallel.pp
        self._like = torch.empty(model.shape.hidden, dtype=self._config.params_dtype, device=device)
        self._channels: list[ActivationChannel] = []

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        super().close()

    def _channel(self, connection: Connection | None) -> ActivationChannel:
        self._channels.append(ActivationChannel(connection, self._groups.tp, self._like))
        return self._channels[-1]

    def _tasks(self, worker: int, count: int, backward: bool) -> list[tuple[str, int]]:
        hops, lags = route(self._stages, backward), self.lags.training if backward else self.lags.inference
        return [(hops[place].work, number) for place, number in order(hops, lags, worker, count)]

    @span("forward")
    def _forward(self, module: Any, inputs: PackedRows, hidden: Tensor | None = None) -> Tensor:
        training = self.role.training if torch.is_grad_enabled() else None
        if hidden is not None:
            module.set_input_tensor(hidden.requires_grad_(training is not None))
        with self._saving():
            output: Tensor = module(inputs)
        self._forget_inputs()
        return output

    @span("backward")
    def _backward(self, output: Tensor, gradient: Tensor | None, last: bool) -> None:
        """In the last backward pass through some layers, each bucket is reduced as soon as it is complete."""
        (wrapped,) = self._trained().chunks
        holding: AbstractContextManager[None] = nullcontext() if last else wrapped.no_sync()
        with holding:
            torch.autograd.backward(output, gradient)

    def _finish_gradients(self) -> None:
        self._config.finalize_model_grads_func(self._trained().chunks, None, pg_collection=self._groups)


def gradient_of(hidden: Tensor) -> Tensor:
    assert hidden.grad is not None
    return hidden.grad
