"""Lays a micro-batch's rows end to end, with each shared prefix once, and takes one cp rank's share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrl.runtime.engine.micro_batches import input_length, prefix_sharers
from distrl.runtime.engine.packed import PackedRows
from distrl.runtime.engine.rope import Rotary
from distrl.runtime.kernels.spans import AttentionMetadata, Indices
from distrl.runtime.sequences import Row
from distrl.runtime.transfer import upload

_NOTHING = np.empty(0, np.int64)


@dataclass(frozen=True)
class Packed:
    inputs: PackedRows
    counts: list[int]  # of each row's targets
    sources: Tensor  # this rank's tokens that predict a target; a shared one can predict several
    # For each of those targets, ordered by its source:
    predictors: Indices  # its source's place in `sources`
    labels: Indices
    places: Tensor  # its place among all the micro-batch's targets

    def predictions(self, copies: int) -> Tensor:
        """For each of this rank's tokens, `copies` times: the number of targets that it predicts."""
        counts = upload(np.bincount(self.predictors), self.sources.device)
        return torch.zeros_like(self.inputs.positions).index_copy_(0, self.sources, counts)[:, None].repeat(1, copies)


class _Segment(NamedTuple):
    start: int
    tokens: Indices
    prefix: Indices  # the places of the tokens that come before it in its row
    source: int  # a row that has its tokens; -1 for padding

    @property
    def row(self) -> Indices:
        return np.concatenate([self.prefix, self.start + np.arange(len(self.tokens))])


@dataclass(frozen=True)
class Packer:
    rope: Rotary | None
    device: torch.device
    tp: int
    cp_group: Any

    def pack(self, rows: Sequence[Row]) -> Packed:
        """No rows give a batch of padding alone, which serves as filler."""
        cp, cp_rank = self.cp_group.size(), self.cp_group.rank()
        segments, sources = _lay_out(rows, self._multiple)
        tokens = np.concatenate([segment.tokens for segment in segments])
        positions = np.concatenate([len(segment.prefix) + np.arange(len(segment.tokens)) for segment in segments])
        labels = np.concatenate([_NOTHING, *(row.tokens.numpy()[row.targets.numpy()] for row in rows)])

        shares = [_share(len(tokens), cp, rank) for rank in range(cp)]
        gathered = np.concatenate([np.arange(piece.start, piece.stop) for share in shares for piece in share])
        place = np.argsort(gathered)  # of each token, among all ranks' tokens in rank order
        size = len(tokens) // cp
        first = cp_rank * size
        spans = []
        for piece in shares[cp_rank]:
            for segment in segments:
                start, stop = max(piece.start, segment.start), min(piece.stop, segment.start + len(segment.tokens))
                if start < stop:
                    seen = segment.row[: len(segment.prefix) + stop - segment.start]
                    spans.append(AttentionMetadata(int(place[start]) - first, stop - start, place[seen]))
        own = gathered[first : first + size]
        predicted = np.flatnonzero(place[sources] // size == cp_rank)
        predicted = predicted[np.argsort(place[sources[predicted]], kind="stable")]
        distinct, predictors = np.unique(place[sources[predicted]] - first, return_inverse=True)
        inputs = PackedRows(self._tensor(tokens[own]), self._tensor(positions[own]), self.rope, spans)
        if any(row.experts is not None for row in rows):
            inputs.replayed = upload(_replayed(rows, segments)[own], self.device)
        return Packed(
            inputs,
            counts=[int(row.targets.sum()) for row in rows],
            sources=self._tensor(distinct),
            predictors=predictors,
            labels=labels[predicted],
            places=self._tensor(predicted),
        )

    def activation_length(self, rows: Sequence[Row]) -> int:
        """The tokens that one rank holds between layers, where tp shards the sequence too."""
        segments, _ = _lay_out(rows, self._multiple)
        return sum(len(segment.tokens) for segment in segments) // (self.tp * int(self.cp_group.size()))

    @property
    def _multiple(self) -> int:
        cp: int = self.cp_group.size()
        return cp * math.lcm(2, self.tp) if cp > 1 else self.tp

    def _tensor(self, values: Indices) -> Tensor:
        return upload(values, self.device)


def _lay_out(rows: Sequence[Row], multiple: int) -> tuple[list[_Segment], Indices]:
    """The segments, padded to a multiple, and the place of the token that predicts each target."""
    segments: list[_Segment] = []
    sources = [_NOTHING] * len(rows)
    length = 0

    def append(tokens: Indices, source: int, prefix: Indices = _NOTHING) -> Indices:
        nonlocal length
        segments.append(_Segment(length, tokens, prefix, source))
        length += len(tokens)
        return segments[-1].row

    for members in prefix_sharers(rows):
        leader = rows[members[0]]
        previous = leader.tokens.numpy()[: leader.shared] if len(members) > 1 else _NOTHING
        places = append(previous, members[0])
        inputs = {index: rows[index].tokens.numpy()[: input_length(rows[index])] for index in members}
        # Samples often begin alike too. In sorted order, a row has the most in common with the one before it.
        for index, tokens in sorted(inputs.items(), key=lambda item: item[1].tobytes()):
            if len(tokens):
                common = _common_length(previous, tokens)
                previous, places = tokens, append(tokens[common:], index, places[:common])
                sources[index] = places[np.flatnonzero(rows[index].targets.numpy()) - 1]
    append(np.zeros(-length % multiple if length else multiple, np.int64), -1)
    return segments, np.concatenate([_NOTHING, *sources])


def _replayed(rows: Sequence[Row], segments: list[_Segment]) -> Indices:
    """The sampler's experts for each token. Padding takes those of some real token."""
    known = [row.experts.numpy() for row in rows if row.experts is not None]
    return np.concatenate(
        [
            known[it.source][len(it.prefix) :][: len(it.tokens)] if it.source >= 0 else known[0][[0] * len(it.tokens)]
            for it in segments
        ]
    )


def _common_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _share(length: int, cp: int, rank: int) -> list[range]:
    """An early piece and a late one, so that a long row's attention costs every rank the same."""
    if cp == 1:
        return [range(length)]
    piece = length // (2 * cp)
    return [range(index * piece, (index + 1) * piece) for index in (rank, 2 * cp - 1 - rank)]
