"""Rotary positions."""

import math

import torch
from torch import Tensor

from distrl.compiler.plan.architecture import Rope
from distrl.runtime.kernels.heads import Rotation


class Rotary:
    def __init__(self, rope: Rope, dtype: torch.dtype, device: torch.device) -> None:
        self._frequencies = torch.tensor(frequencies(rope), dtype=torch.float32, device=device)
        self._factor, self._dtype = rope.scaling.attention_factor if rope.scaling else 1.0, dtype

    def at(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos() * self._factor, angles.sin() * self._factor
        return Rotation(torch.cat([cos, cos], -1).to(self._dtype), torch.cat([-sin, sin], -1).to(self._dtype))


def frequencies(rope: Rope) -> list[float]:
    """The angle by which each pair of channels turns per position."""
    plain = [rope.base ** (-channel / rope.channels) for channel in range(0, rope.channels, 2)]
    scaling = rope.scaling
    if scaling is None:
        return plain
    if scaling.kind == "linear":
        kept = [0.0] * len(plain)
    elif scaling.kind == "llama3":
        turns = [scaling.original_context * frequency / math.tau for frequency in plain]
        kept = [(count - scaling.slow_turns) / (scaling.fast_turns - scaling.slow_turns) for count in turns]
    else:
        # YaRN blends by the pair's index, between the pairs that make those numbers of turns.
        fast, slow = (
            rope.channels / 2 * math.log(scaling.original_context / (count * math.tau), rope.base)
            for count in (scaling.fast_turns, scaling.slow_turns)
        )
        if scaling.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        first, last = max(fast, 0), min(slow, rope.channels - 1)
        kept = [1 - (pair - first) / (last - first or 1e-3) for pair in range(len(plain))]
    shares = [min(max(share, 0.0), 1.0) for share in kept]
    return [each * (share + (1 - share) / scaling.factor) for each, share in zip(plain, shares, strict=True)]
