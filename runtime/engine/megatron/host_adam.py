"""AdamW whose master weights and moments live on the host, and pass through the device a piece at a time."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distrl.compiler.plan.kernels import ADAM_LANES, ADAM_PIECE
from distrl.runtime.engine.megatron.masters import MOMENTS, Master
from distrl.runtime.engine.pinned import pieces

_SMALLEST_PIECE = 2**16


class _Piece(NamedTuple):
    master: Master
    settings: dict[str, Any]
    whole: Tensor  # Megatron's master, which has no memory left but is still given the gradient
    span: slice


class HostAdam:
    def __init__(self, masters: Iterable[tuple[dict[str, Any], Master]], device: torch.device) -> None:
        self._device, self._updates = device, torch.zeros((), device=device)
        self._lanes = [torch.cuda.Stream() for _ in range(ADAM_LANES)]
        self._pieces: list[_Piece] = []
        for settings, (parameter, first, whole, _) in masters:
            is_copy = parameter.dtype != torch.float32
            for span in pieces(whole.numel(), ADAM_PIECE, _SMALLEST_PIECE):
                values = whole.detach().view(-1)[span]
                state = {name: torch.zeros(len(values), pin_memory=True) for name in MOMENTS} | {"step": self._updates}
                if is_copy:
                    values = torch.empty(len(values), pin_memory=True).copy_(values, non_blocking=True)
                self._pieces.append(_Piece(Master(parameter, first + span.start, values, state), settings, whole, span))
            if is_copy:
                whole.untyped_storage().resize_(0)
        torch.cuda.current_stream().synchronize()

    @property
    def masters(self) -> list[Master]:
        return [piece.master for piece in self._pieces]

    def step(self, gradient_scale: Tensor | None) -> None:
        """Each lane uploads, updates and downloads in order, so the lanes overlap the three."""
        self._updates += 1
        longest = max((len(piece.master.values) for piece in self._pieces), default=0)
        buffers = torch.empty(ADAM_LANES, 3, -(-longest // 4) * 4, device=self._device)  # aligned for wide loads
        for lane in self._lanes:
            lane.wait_stream(torch.cuda.current_stream())
        for piece, (lane, buffer) in zip(self._pieces, cycle(zip(self._lanes, buffers, strict=True))):
            with torch.cuda.stream(lane):
                self._update(piece, buffer[:, : len(piece.master.values)], gradient_scale)
        for lane in self._lanes:
            torch.cuda.current_stream().wait_stream(lane)

    def _update(self, piece: _Piece, buffer: Tensor, gradient_scale: Tensor | None) -> None:
        master, settings = piece.master, piece.settings
        homes = [master.values, *(master.state[name] for name in MOMENTS)]
        values, first, second = (
            there.copy_(home, non_blocking=True) for there, home in zip(buffer, homes, strict=True)
        )
        assert piece.whole.grad is not None
        torch._fused_adamw_(
            [values],
            [piece.whole.grad.view(-1)[piece.span]],
            [first],
            [second],
            [],
            [self._updates],
            lr=settings["lr"],
            beta1=settings["betas"][0],
            beta2=settings["betas"][1],
            weight_decay=settings["weight_decay"],
            eps=settings["eps"],
            amsgrad=False,
            maximize=False,
            grad_scale=gradient_scale,
        )
        for home, there in zip(homes, buffer, strict=True):
            home.copy_(there, non_blocking=True)
        if master.values.is_cpu:
            master.weights.copy_(values)
