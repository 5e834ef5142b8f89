"""Decodes any model with its own cache, a wave of rows at a time. A prompt is computed once, and ended rows leave."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from distrl.compiler.plan.paging import DRAW_ROWS
from distrl.runtime.engine.transformers.engine import TransformersEngine
from distrl.runtime.errors import NonFiniteError
from distrl.runtime.generation.native.sampler import Draws, Sampler
from distrl.runtime.generation.protocol import Completion, Endings, FinishReason, Request
from distrl.runtime.generation.transformers.own_cache import Caching, Rows, sound_caching
from distrl.runtime.workers.spans import span


@dataclass(eq=False)
class _Sample:
    request: Request
    index: int  # of its seed
    tokens: list[int]  # with the prompt
    row: int = 0  # in the wave, the one with all but its last token
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    @property
    def drawn(self) -> int:
        return len(self.log_probs)

    def ended(self, reason: FinishReason) -> Completion:
        return Completion(
            request=self.request.id,
            index=self.index,
            tokens=self.tokens[len(self.request.prompt) :],
            log_probs=self.log_probs,
            versions=self.versions,
            finish_reason=reason,
        )


class WaveDecoding:
    def __init__(self, engine: TransformersEngine, sampler: Sampler, endings: Endings, cache_tokens: int) -> None:
        self._engine, self._sampler, self._endings, self._cache_tokens = engine, sampler, endings, cache_tokens
        self.caching = sound_caching(engine)
        self._waiting: list[_Sample] = []
        self._running: list[_Sample] = []
        self._rows: Rows | None = None

    def shortfalls(self) -> list[str]:
        return [self.caching.value]

    def add(self, request: Request) -> None:
        self._waiting += [_Sample(request, index, list(request.prompt)) for index in range(len(request.seeds))]

    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def step(self, version: int) -> list[Completion]:
        if not self.busy():
            return []
        if self._rows and self._running:
            with span("decode", joins=True):
                return self._draw(self._continue(self._rows), version)
        with span("prefill"):
            return self._draw(self._start_wave(), version)

    def abort(self, request: int) -> list[Completion]:
        aborted = [each for each in self._running + self._waiting if each.request.id == request]
        self._running = [each for each in self._running if each.request.id != request]
        self._waiting = [each for each in self._waiting if each.request.id != request]
        return [each.ended("abort") for each in aborted]

    def drop_cache(self, free: bool) -> None:
        self._waiting, self._running, self._rows = self._running + self._waiting, [], None

    def _draw(self, logits: Tensor, version: int) -> list[Completion]:
        samples, self._running, ended = self._running, [], []
        draws = Draws.of([(each.request, each.index, each.drawn) for each in samples], logits.device)
        tokens, log_probs = self._sampler.draw(logits[[each.row for each in samples]], draws)
        if not torch.isfinite(log_probs).all():
            raise NonFiniteError(
                "the generator's logits are not finite: its weights have diverged, or its dtype overflows"
            )
        for sample, token, log_prob in zip(samples, tokens.tolist(), log_probs.tolist(), strict=True):
            sample.tokens.append(token)
            sample.log_probs.append(log_prob)
            sample.versions.append(version)
            if reason := self._endings.reason(sample.request, sample.tokens, sample.drawn):
                ended.append(sample.ended(reason))
            else:
                self._running.append(sample)
        if not self._running:
            self._rows = None
        return ended

    def _start_wave(self) -> Tensor:
        """A priority's longest rows go first, as many as the cache holds once they are padded and complete."""
        self._waiting.sort(key=lambda each: (each.request.priority, -len(each.tokens)))
        width, new, count = len(self._waiting[0].tokens), 0, 0
        for sample in self._waiting[:DRAW_ROWS]:
            new = max(new, sample.request.max_new_tokens - sample.drawn)
            is_unlike = len(sample.tokens) > width or (self.caching is Caching.EQUAL and len(sample.tokens) < width)
            if count and (is_unlike or (count + 1) * (width + new) > self._cache_tokens):
                break
            count += 1
        self._running, self._waiting = self._waiting[:count], self._waiting[count:]
        self._rows = Rows(self._engine, self.caching, self._merged([tuple(each.tokens) for each in self._running]))
        return self._rows.start()

    def _continue(self, rows: Rows) -> Tensor:
        steps = self._merged([(each.row, each.tokens[-1]) for each in self._running])
        return rows.extend([parent for parent, _ in steps], [token for _, token in steps])

    def _merged(self, keys: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Samples that have the same tokens so far share a row."""
        places: dict[tuple[int, ...], int] = {}
        for sample, key in zip(self._running, keys, strict=True):
            sample.row = places.setdefault(key, len(places))
        return list(places)
