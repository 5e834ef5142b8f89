"""Muon: momentum that is orthogonalised, one whole canonical matrix at a time, whichever ranks hold its parts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distrl.runtime.engine.megatron.masters import Master, slices_in
from distrl.runtime.engine.megatron.muon_rounds import MatrixJob, rounds_of
from distrl.runtime.weights.shards import Shard
from distrl.runtime.weights.slices import TensorSlice

MOMENTUM = 0.95
_STEPS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)  # of the Newton-Schulz iteration
_ADAMS_SIZE = 0.2  # an update is scaled to about this root mean square, as AdamW's, so that `lr` means the same


class Muon:
    def __init__(self, shards: Sequence[tuple[Shard, Tensor]], masters: Sequence[Master], device: torch.device) -> None:
        """It takes those of `masters` that belong to the shards' parameters. It is collective."""
        by_parameter = defaultdict(list)
        for shard, parameter in shards:
            by_parameter[parameter].append(shard)
        self._held = [(it, by_parameter[it.parameter]) for it in masters if it.parameter in by_parameter]
        self._device, self._rank = device, dist.get_rank()
        for master, _ in self._held:
            master.state.update(step=torch.zeros((), device=device), exp_avg=torch.zeros_like(master.values))
        self._values = dict(self._views(lambda master: master.values))  # views survive parking
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, list(self._values))
        self._rounds = rounds_of(everyone, self._rank)
        narrow = device.type == "cuda" and any(master.parameter.dtype == torch.bfloat16 for master, _ in self._held)
        self._dtype = torch.bfloat16 if narrow else torch.float32

    @torch.no_grad()
    def step(self, lr: float, weight_decay: float, gradient_scale: Tensor | None) -> None:
        """It takes the gradients away, so that Adam passes over these parameters."""
        for master, _ in self._held:
            gradient, momentum = _gradient(master), master.state["exp_avg"]
            if gradient_scale is not None:
                gradient /= gradient_scale
            gradient.lerp_(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)  # Nesterov's
            master.state["step"] += 1
            master.values.mul_(1 - lr * weight_decay)
        directions = dict(self._views(_gradient))
        for jobs, is_shared in self._rounds:
            for slice_, update in self._orthogonalised(jobs, directions, is_shared):
                self._values[slice_].sub_(update, alpha=lr * _ADAMS_SIZE * max(slice_.shape) ** 0.5)
        for master, _ in self._held:
            master.values.grad = None

    def _views(self, tensor_of: Callable[[Master], Tensor]) -> Iterator[tuple[TensorSlice, Tensor]]:
        for master, shards in self._held:
            flat = tensor_of(master).detach().view(-1)
            for shard in shards:
                yield from slices_in(shard, master, flat)

    def _orthogonalised(
        self, jobs: list[MatrixJob], directions: dict[TensorSlice, Tensor], is_shared: bool
    ) -> Iterator[tuple[TensorSlice, Tensor]]:
        """Each part goes to its matrix's owner, and comes back in the same buffer."""
        held = [(job.owner, part) for job in jobs for rank, part in job.parts if rank == self._rank]
        owned = sorted((job for job in jobs if job.owner == self._rank), key=lambda job: job.shape)
        taken = [(rank, part) for job in jobs if job.owner == self._rank for rank, part in job.parts]
        outgoing, sent, parts = self._buffer(held)
        for slice_, part in parts:
            part.copy_(directions[slice_])
        incoming, received, arrivals = self._buffer(taken) if is_shared else (outgoing, sent, parts)
        if is_shared:
            dist.all_to_all_single(incoming, outgoing, received, sent)
        for shape, alike in groupby(owned, lambda job: job.shape):
            places = {job.name: place for place, job in enumerate(alike)}
            own = [(places[slice_.name], slice_.index, part) for slice_, part in arrivals if slice_.name in places]
            matrices = torch.empty(len(places), *shape, dtype=self._dtype, device=self._device)
            for place, index, part in own:
                matrices[place][index] = part
            matrices = newton_schulz(matrices)
            for place, index, part in own:
                part.copy_(matrices[place][index])
        if is_shared:
            dist.all_to_all_single(outgoing, incoming, sent, received)
        yield from parts

    def _buffer(
        self, parts: list[tuple[int, TensorSlice]]
    ) -> tuple[Tensor, list[int], list[tuple[TensorSlice, Tensor]]]:
        """For parts that each go to or come from a rank: the buffer, each rank's share of it, and each part's."""
        parts, counts = sorted(parts, key=lambda each: each[0]), [0] * dist.get_world_size()
        for rank, slice_ in parts:
            counts[rank] += slice_.count
        buffer = torch.empty(sum(counts), device=self._device)
        views = buffer.split([slice_.count for _, slice_ in parts])
        return (
            buffer,
            counts,
            [(slice_, view.view(slice_.size)) for (_, slice_), view in zip(parts, views, strict=False)],
        )


def newton_schulz(matrices: Tensor) -> Tensor:
    """Brings the singular values of each of a batch near 1. It overwrites its input."""
    is_tall, (linear, cubic, quintic) = matrices.shape[1] > matrices.shape[2], _COEFFICIENTS
    wide = matrices.mT if is_tall else matrices
    wide /= torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp(min=1e-7)
    for _ in range(_STEPS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.mT if is_tall else wide


def _gradient(master: Master) -> Tensor:
    assert master.values.grad is not None
    return master.values.grad
