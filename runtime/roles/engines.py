"""Starts the engine that a role's model runs on. A worker imports only that one."""

from collections.abc import Callable
from typing import Any

import torch

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.engine.protocol import TrainingEngine
from distrl.runtime.health.stopwatch import LayerStopwatch, PassTimes, Stopwatch


def start_engine(role: ModelRole, model: Model, seed: int, device: torch.device) -> TrainingEngine:
    if model.architecture.on_transformers:
        from distrl.runtime.engine.transformers.engine import TransformersEngine

        return TransformersEngine(role, model, seed, device)
    from distrl.runtime.engine.megatron.engine import Engine

    return Engine(role, model, seed, device)


def stopwatch_for(model: Model) -> Callable[[Any], PassTimes]:
    return LayerStopwatch if model.architecture.on_transformers else Stopwatch
