"""One rank of a reference, which may follow a policy."""

from pathlib import Path

import torch

from distrl.compiler.plan.calls import Sync
from distrl.compiler.plan.plan import Plan
from distrl.runtime.roles.model import ModelWorker
from distrl.runtime.weights.checkpoint import load_views, save_views
from distrl.runtime.weights.slices import Views, copy_views, on_host


class ReferenceWorker(ModelWorker):
    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__(plan, name)
        self._average: Views = []
        if self.role.following and self.role.following.averages:
            weights = self.engine.changing_weights(to_write=False)
            self._average = on_host((slice_ for slice_, _ in weights), torch.float32)
            copy_views(weights, self._average)

    def receive(self, call: Sync, step: int) -> None:
        weights = self.engine.changing_weights()
        self._take_from(call.source, weights)
        if self._average:
            for (_, average), (_, latest) in zip(self._average, weights, strict=True):
                average.lerp_(latest.to(average), call.mix)
            copy_views(self._average, weights)

    def save(self, checkpoint: Path, step: int) -> None:
        weights = self._average or self.engine.changing_weights(to_write=False)
        save_views(checkpoint / self.name, weights, self.model.shape, self.plan.experiment.seed)

    def load(self, checkpoint: Path) -> None:
        weights = self.engine.changing_weights()
        load_views(checkpoint / self.name, self._average or weights, self.model, self.role)
        if self._average:
            copy_views(self._average, weights)
