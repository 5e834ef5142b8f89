"""A rank's weights, or with LoRA its adapters, set aside on the host, for a generator that takes them up later."""

from typing import TYPE_CHECKING

import torch

from distrl.runtime.weights.holding import Tensors, parameters_of
from distrl.runtime.weights.table import is_adapter

if TYPE_CHECKING:
    from distrl.runtime.engine.engine import Engine

Snapshot = Tensors


def snapshot(engine: "Engine") -> Snapshot:
    with engine.active():
        return {key: parameter.detach().to("cpu", copy=True) for key, parameter in _changing(engine).items()}


def blank_snapshot(engine: "Engine") -> Snapshot:
    return {key: torch.zeros(each.shape, dtype=each.dtype) for key, each in _changing(engine).items()}


def restore(engine: "Engine", held: Snapshot) -> None:
    with engine.active():
        for key, parameter in _changing(engine).items():
            parameter.detach().copy_(held[key])


def _changing(engine: "Engine") -> Tensors:
    return {key: each for key, each in parameters_of(engine).items() if is_adapter(key[1]) or not engine.role.lora}
