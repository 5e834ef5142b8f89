"""The real engines, for a simulated GPU: they read no weights, and the other side of an edge is absent."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from distrl.runtime.edge.channel import ActivationChannel
from distrl.runtime.edge.ends import EdgeEngine
from distrl.runtime.edge.middle import CloudEngine
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.engine.micro_batches import MicroBatches
from distrl.runtime.engine.packing import Packer
from distrl.runtime.sequences import Loss, Row


class _Silence:
    """A connection to nobody."""

    def send(self, message: object) -> None: ...

    def receive(self) -> dict[str, float]:
        return {"norm": 0.0}

    def close(self) -> None: ...


class _AbsentSide(ActivationChannel):
    def __init__(self, tp_group: Any, like: Tensor) -> None:
        super().__init__(cast(Any, _Silence()), tp_group, like)

    def receive(self, tokens: int) -> Tensor:
        whole = self._like.new_empty(tokens, 1, len(self._like))
        return whole if self._group.size() == 1 else whole[: tokens // self._group.size()].clone()


class Unloaded(Engine):
    def _load_weights(self, seed: int) -> None: ...

    def _plan(self, rows: Sequence[Row], keep_groups: bool) -> list[list[int]]:
        return self.planned(super()._plan(rows, keep_groups))

    def planned(self, batches: list[list[int]]) -> list[list[int]]:
        """Called when a call's micro-batches are about to run."""
        return batches


class UnloadedEdge(Unloaded, EdgeEngine):
    def meet_nobody(self) -> None:
        self._entries = self._exits = [_AbsentSide(self._groups.tp, self._like) for _ in self.served]


class UnloadedCloud(Unloaded, CloudEngine):
    """It takes rows, and does what an edge with those rows would tell it."""

    def meet_nobody(self) -> None:
        self._orders = None
        self._before = self._after = _AbsentSide(self._groups.tp, self._like)

    def infer(self, rows: Sequence[Row], temperature: float = 1.0, entropy: bool = False) -> None:
        self._obey(rows, backward=False, keep_groups=False)

    def accumulate(
        self,
        rows: Sequence[Row],
        loss: Loss,
        temperature: float = 1.0,
        entropy: bool = False,
        keep_groups: bool = False,
    ) -> None:
        self._obey(rows, backward=True, keep_groups=keep_groups)

    def _obey(self, rows: Sequence[Row], backward: bool, keep_groups: bool) -> None:
        batches = MicroBatches(rows, self.role.micro_batch, self.role.micro_tokens, keep_groups)
        packer = Packer(None, torch.device("cpu"), self._groups.tp.size(), self._groups.cp)
        numbers = self.planned(batches.spread_over(len(batches)))
        spans = [list(packer.pack([rows[index] for index in batch]).inputs.spans) for batch in numbers]
        with self.active(), torch.set_grad_enabled(backward):
            self._pass(spans, backward)
