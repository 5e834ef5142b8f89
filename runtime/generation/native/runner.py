"""Runs the passes that the scheduler chose, and draws their tokens."""

from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from distrl.compiler.plan.paging import DRAW_ROWS
from distrl.runtime.engine.packed import PackedBatch, PackedRows
from distrl.runtime.engine.rope import Rotary
from distrl.runtime.errors import NonFiniteError
from distrl.runtime.generation.native.cache import Cache, Decode, Prefill
from distrl.runtime.generation.native.graphs import Graphs, Pass
from distrl.runtime.generation.native.sampler import Draws, Sampler
from distrl.runtime.generation.native.scheduler import Chunk, Copies, Drawn
from distrl.runtime.generation.native.sequence import Sequence
from distrl.runtime.kernels.spans import AttentionMetadata
from distrl.runtime.workers.spans import span


class Decoder(Protocol):
    """A model whose attention goes through the batch that it is given."""

    @property
    def device(self) -> torch.device: ...

    @property
    def rope(self) -> Rotary | None: ...

    def hidden_states(self, inputs: PackedBatch) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


class Fused(NamedTuple):
    """Passes that take the place of Megatron's layers."""

    prefill: Pass
    decode: Pass


class _Slice(NamedTuple):
    """Samples whose logits exist together."""

    rows: slice  # of the hidden states
    row_of: Tensor | None  # for each sample, among those rows; None where each has its own
    draws: Draws


class Runner:
    def __init__(
        self, model: Decoder, cache: Cache, sampler: Sampler, graphs: Graphs | None, fused: Fused | None
    ) -> None:
        self._model, self._cache, self._sampler, self._graphs = model, cache, sampler, graphs
        self._device = model.device
        self._fused = fused

    @span("prefill")
    def prefill(self, chunks: list[Chunk]) -> list[Drawn]:
        """One token for each sample of the sequences whose last chunk this is."""
        hidden, stops = self._prefill_once(chunks), accumulate(it.stop - it.start for it in chunks)
        ends = [stop - 1 for stop, chunk in zip(stops, chunks, strict=True) if chunk.is_last]
        if not ends:
            return []
        slices = self._slices([chunk.sequence for chunk in chunks if chunk.is_last])
        return _read([self._draw(hidden[ends], slices, 0)])

    @span("decode", joins=True)
    def decode(self, sequences: list[Sequence], steps: int, copies: Copies) -> list[Drawn]:
        """The host reads the device once, after all steps. More than one needs a sequence for each sample."""
        self._cache.copy(copies)
        pages = self._table(sequences)
        inputs = [[sequence.tokens[-1] for sequence in sequences], [sequence.computed for sequence in sequences]]
        tokens, positions = torch.tensor(inputs, device=self._device)
        slices, drawn = self._slices(sequences), []
        held = [slot for sequence in sequences for slot in sequence.slots]
        slots = torch.tensor(held, device=self._device) if held else None
        forward = partial(self._decode_once, table=pages, slots=slots)
        run = self._graphs.prepare(self._decode_once, pages, slots, self._cache.scratch) if self._graphs else forward
        for step in range(steps):
            drawn.append(self._draw(run(tokens, positions + step), slices, step))
            tokens, _ = drawn[-1]
        return _read(drawn)

    def idle(self) -> None:
        """A pass that only serves the other replicas' tokens with this one's experts."""
        nothing = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._model.hidden_states(
            PackedRows(nothing, nothing, self._model.rope, [AttentionMetadata(0, 1, np.arange(1))])
        )

    def _table(self, sequences: list[Sequence]) -> Tensor:
        table = np.zeros((len(sequences), max(len(sequence.pages) for sequence in sequences)), np.int32)
        for row, sequence in zip(table, sequences, strict=True):
            row[: len(sequence.pages)] = sequence.pages
        return torch.from_numpy(table).to(self._device)

    def _prefill_once(self, chunks: list[Chunk]) -> Tensor:
        if not self._fused:
            return self._model.hidden_states(Prefill(self._cache, self._model.rope, chunks))
        tokens = torch.tensor([token for it in chunks for token in it.sequence.tokens[it.start : it.stop]])
        positions = torch.cat([torch.arange(it.start, it.stop) for it in chunks])
        lengths = torch.tensor([it.stop - it.start for it in chunks])
        table = self._table([it.sequence for it in chunks]).repeat_interleave(lengths, 0)
        return self._fused.prefill(tokens, positions, table)

    def _decode_once(self, tokens: Tensor, positions: Tensor, table: Tensor, slots: Tensor | None = None) -> Tensor:
        if self._fused:
            return self._fused.decode(tokens, positions, table)
        return self._model.hidden_states(Decode(self._cache, self._model.rope, tokens, positions, table, slots))

    def _slices(self, sequences: list[Sequence]) -> list[_Slice]:
        samples = [(row, it, sample) for row, it in enumerate(sequences) for sample in it.samples]
        slices = []
        for first in range(0, len(samples), DRAW_ROWS):
            own = samples[first : first + DRAW_ROWS]
            rows = range(own[0][0], own[-1][0] + 1)
            row_of = [row - rows.start for row, _, _ in own]
            slices.append(
                _Slice(
                    slice(rows.start, rows.stop),
                    torch.tensor(row_of, device=self._device) if len(rows) < len(own) else None,
                    Draws.of([(it.request, sample.index, it.drawn) for _, it, sample in own], self._device),
                )
            )
        return slices

    def _draw(self, hidden: Tensor, slices: list[_Slice], step: int) -> tuple[Tensor, Tensor]:
        drawn = []
        for rows, row_of, draws in slices:
            logits = self._model.logits(hidden[rows])
            drawn.append(self._sampler.draw(logits if row_of is None else logits[row_of], draws.later(step)))
        tokens, log_probs = map(torch.cat, zip(*drawn, strict=True))
        return tokens, log_probs


def _read(steps: list[tuple[Tensor, Tensor]]) -> list[Drawn]:
    tokens, log_probs = (torch.stack(each, 1).cpu() for each in zip(*steps, strict=True))
    if not log_probs.isfinite().all():
        raise NonFiniteError("the generator's logits are not finite: its weights have diverged, or its dtype overflows")
    return list(map(Drawn, tokens.tolist(), log_probs.tolist()))
