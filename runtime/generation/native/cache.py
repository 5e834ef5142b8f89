"""What a generator keeps of the tokens so far, and the two kinds of pass that use it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrl.compiler.plan.architecture import Architecture, Attention, DeltaNet, LatentAttention
from distrl.compiler.plan.paging import PAGE_TOKENS
from distrl.runtime.engine.packed import AttentionCall, PackedBatch, PackedRows
from distrl.runtime.engine.rope import Rotary
from distrl.runtime.generation.native.scheduler import Chunk, Copies
from distrl.runtime.kernels.delta_rule import DeltaInputs, RecurrentState, delta_rule, delta_step
from distrl.runtime.kernels.latent_attention import latent_attention
from distrl.runtime.kernels.paged_attention import PlainPagedAttention
from distrl.runtime.kernels.spans import AttentionMetadata, Indices
from distrl.runtime.transfer import upload


class CacheSize(NamedTuple):
    pages: int
    slots: int  # of recurrent states
    tp: int
    records_experts: bool


class Cache:
    def __init__(
        self,
        kernel: PlainPagedAttention,
        architecture: Architecture,
        size: CacheSize,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """One page and one slot more than the scheduler has take the writes of padding rows."""
        self.kernel, self.device, self.scratch = kernel, device, (size.pages, size.slots)
        pages, mixers = size.pages + 1, [layer.mixer for layer in architecture.layers]

        def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        # All keys and values are in one block, which a recorded kernel finds by a single address.
        heads = {it: max(it.kv_heads // size.tp, 1) for it in mixers if isinstance(it, Attention)}
        widths = [2 * pages * PAGE_TOKENS * heads[it] * it.head_size for it in mixers if isinstance(it, Attention)]
        memory = empty(sum(widths))
        blocks = iter(memory.split(widths) if widths else ())
        self.layers: list[Sequence[Tensor]] = []
        self._paged: list[Tensor] = []  # each [parts, pages, ..]
        self._slotted: list[Tensor] = []
        for mixer in mixers:
            match mixer:
                case Attention():
                    self._paged.append(next(blocks).view(2, pages, -1))
                    self.layers.append(kernel.view(self._paged[-1], heads[mixer]))
                case LatentAttention():
                    self._paged.append(empty(1, pages, PAGE_TOKENS, 1, mixer.latent_size + mixer.rotary_size))
                    self.layers.append(self._paged[-1].unbind())
                case DeltaNet():
                    history = empty(size.slots + 1, mixer.taps - 1, mixer.channels // size.tp)
                    sizes = mixer.value_heads // size.tp, mixer.key_size, mixer.value_size
                    self.layers.append((history, empty(size.slots + 1, *sizes, dtype=torch.float32)))
                    self._slotted += self.layers[-1]
        self.experts: Tensor | None = None  # that each cached token went to
        if size.records_experts and architecture.experts:
            choices = len(architecture.routed_layers), architecture.experts.top_k
            self.experts = empty(pages, PAGE_TOKENS, *choices, dtype=torch.int16)
            self._paged.append(self.experts[None])

    def recorded(self) -> list[Tensor]:
        """Those whose addresses a CUDA graph holds."""
        return [each for each in self._paged if each.dim() > 3 or not self.kernel.follows_cache] + self._slotted

    def copy(self, copies: Copies) -> None:
        for pairs, tensors, axis in ((copies.pages, self._paged, 1), (copies.slots, self._slotted, 0)):
            if pairs:
                sources, targets = torch.tensor(pairs, device=self.device).unbind(1)
                for each in tensors:  # one at a time, so that the copy in between stays small
                    each.index_copy_(axis, targets, each.index_select(axis, sources))

    def experts_of(self, pages: list[int], tokens: int) -> Tensor:
        assert self.experts is not None
        return self.experts[pages].flatten(0, 1)[:tokens].cpu()

    def read_memory(self, layer: int, slots: Tensor) -> RecurrentState:
        return RecurrentState(*(each.index_select(0, slots) for each in self.layers[layer]))

    def write_memory(self, layer: int, slots: Tensor, memory: RecurrentState) -> None:
        for each, values in zip(self.layers[layer], memory, strict=True):
            each.index_copy_(0, slots, values)


class Prefill(PackedRows):
    """Chunks of prompts. Each attends to itself and to the tokens before it, which are in the cache."""

    def __init__(self, cache: Cache, rotary: Rotary | None, chunks: list[Chunk]) -> None:
        def tensor(parts: list[Indices]) -> Tensor:
            return upload(np.concatenate(parts), cache.device)

        def locate(places: list[Indices]) -> tuple[Tensor, Tensor]:
            pages = [np.array(it.sequence.pages)[own // PAGE_TOKENS] for it, own in zip(chunks, places, strict=True)]
            return tensor(pages), tensor(places) % PAGE_TOKENS

        new, old = [np.arange(it.start, it.stop) for it in chunks], [np.arange(it.start) for it in chunks]
        # A pass's keys are all the new ones, and after them those from the cache.
        spans, first_new, first_old = [], 0, sum(map(len, new))
        for chunk in chunks:
            length = chunk.stop - chunk.start
            keys = np.concatenate([first_old + np.arange(chunk.start), first_new + np.arange(length)])
            spans.append(AttentionMetadata(first_new, length, keys))
            first_new, first_old = first_new + length, first_old + chunk.start
        tokens = tensor([np.array(it.sequence.tokens[it.start : it.stop]) for it in chunks])
        super().__init__(tokens, tensor(new), rotary, spans)
        self._cache, self._new = cache, locate(new)
        self._old = locate(old) if any(chunk.start for chunk in chunks) else None
        if slots := [slot for chunk in chunks for slot in chunk.sequence.slots]:
            self._slots, self._starts = upload(np.array([slots, [it.start for it in chunks]]), cache.device)

    def remember(self, layer: int, *new: Tensor) -> Sequence[Tensor]:
        pairs = list(zip(self._cache.layers[layer], new, strict=True))
        for cached, values in pairs:
            cached[self._new] = values
        return [torch.cat([values, cached[self._old]]) for cached, values in pairs] if self._old else new

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        memory = self._cache.read_memory(layer, self._slots)
        for each in memory:  # a slot still holds what its last row left
            each.flatten(1).masked_fill_(self._starts[:, None] == 0, 0)
        output, later = delta_rule(self.forest(inputs), inputs, memory)
        assert later is not None
        self._cache.write_memory(layer, self._slots, later)
        return output

    def note_experts(self, place: int, first: int, experts: Tensor) -> None:
        if self._cache.experts is not None:
            self._cache.experts[:, :, place][self._new] = experts.short()

    def _before(self, span: AttentionMetadata) -> None:
        """Its earlier tokens are in its slot."""


class Decode(PackedBatch):
    """One new token for each row. It reads nothing back from the device."""

    decodes = True

    def __init__(
        self,
        cache: Cache,
        rotary: Rotary | None,
        tokens: Tensor,
        positions: Tensor,
        table: Tensor,
        slots: Tensor | None,
    ) -> None:
        super().__init__(tokens, positions, rotary)
        self._cache, self._table, self._slots = cache, table, slots

    @cached_property
    def _new(self) -> tuple[Tensor, Tensor]:
        return self._table.gather(1, (self.positions // PAGE_TOKENS)[:, None])[:, 0], self.positions % PAGE_TOKENS

    def attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._cache.layers[call.layer]
        return self._cache.kernel(query, key, value, (keys, values), self._table, self.positions, call.scores.window)

    def attend_latent(self, call: AttentionCall, query: Tensor, latent: Tensor, size: int) -> Tensor:
        (cached,), output = self._cache.layers[call.layer], query.new_empty(*query.shape[:2], size)
        cached[self._new] = latent
        assert call.scores.scale is not None
        latent_attention.form(call.kernels.fused)(query, cached, self._table, self.positions, call.scores.scale, output)
        return output

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        assert self._slots is not None
        output, memory = delta_step(inputs, self._cache.read_memory(layer, self._slots))
        self._cache.write_memory(layer, self._slots, memory)
        return output

    def note_experts(self, place: int, first: int, experts: Tensor) -> None:
        if self._cache.experts is not None:
            self._cache.experts[:, :, place][self._new] = experts.short()
