"""Continuous batching: a completion starts as soon as the cache has room for it, and leaves when it ends."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distrl.runtime import progress
from distrl.runtime.engine.attention import Indices, PackedStream, Rope, Span, Stream
from distrl.runtime.engine.cache import Cache, Decode, Prefill
from distrl.runtime.engine.head import Head
from distrl.runtime.engine.model import Transformer
from distrl.runtime.engine.sampling import draw
from distrl.runtime.errors import InputError
from distrl.runtime.sequences import Completion, Request, Sampling

# These bound the activations of a prefill and the logits of a draw, which the cache's budget does not count.
_PREFILL_TOKENS = 4096
_DRAW_ROWS = 256


class _Text:
    """A prompt and the tokens after it. Completions that are the same so far hold one, and are computed once."""

    hidden: Tensor  # of its last token


@dataclass(eq=False)
class _Prompt(_Text):
    tokens: Tensor
    unfinished: int
    slots: Indices = field(default_factory=lambda: np.empty(0, np.int64))  # none until it is admitted


@dataclass(eq=False)
class _Draft:
    prompt: _Prompt
    text: _Text
    source: np.random.Generator
    slots: Indices = field(init=False)
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finished: bool = False

    def completion(self) -> Completion:
        return Completion(torch.tensor(self.tokens), torch.tensor(self.log_probs), self.finished)


class Decoder:
    def __init__(self, model: Transformer, head: Head, rope: Rope | None, cache_tokens: int, lockstep: bool) -> None:
        """`lockstep` is for experts that are spread over dp replicas, which then make every pass together."""
        self._model, self._head, self._rope = model, head, rope
        self._cache_tokens, self._lockstep = cache_tokens, lockstep
        self._device = head.weight.device

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        drafts = []
        for request in requests:
            self._check(request, sampling)
            prompt = _Prompt(request.prompt, unfinished=len(request.seeds))
            drafts.append([_Draft(prompt, prompt, np.random.default_rng(seed % 2**64)) for seed in request.seeds])
        needed = sum(len(request.prompt) + len(request.seeds) * sampling.max_new_tokens for request in requests)
        cache = Cache(self._model.config, min(needed, self._cache_tokens), self._device)
        waiting = deque(draft for family in drafts for draft in family)
        running: list[_Draft] = []
        while waiting or running:
            if running:
                self._decode(cache, running)
            running += self._admit(cache, waiting, sampling.max_new_tokens)
            self._extend(running, sampling)
            running = self._retire(cache, running, sampling.max_new_tokens)
        while self._lockstep and self._anyone_busy(False):
            nothing = torch.zeros(1, dtype=torch.int64, device=self._device)
            self._model(PackedStream(nothing, nothing, self._rope, [Span(0, 1, np.arange(1))]))
        return [[draft.completion() for draft in family] for family in drafts]

    def _check(self, request: Request, sampling: Sampling) -> None:
        length = len(request.prompt)
        if not length:
            raise InputError("a prompt has no tokens, so there is nothing to continue")
        if length + sampling.max_new_tokens > self._cache_tokens:
            raise InputError(
                f"a prompt of {length} tokens and {sampling.max_new_tokens} new ones "
                f"do not fit in `cache_tokens` = {self._cache_tokens}"
            )

    def _admit(self, cache: Cache, waiting: deque[_Draft], most_tokens: int) -> list[_Draft]:
        """Reserves each completion's longest length, so that none ever has to be evicted."""
        admitted = []
        prefills: list[list[_Prompt]] = []
        while waiting:
            prompt = waiting[0].prompt
            missing = len(prompt.tokens) - len(prompt.slots)
            if missing + most_tokens > cache.room:
                break
            if missing:
                prompt.slots = cache.take(missing)
                if not prefills or missing + sum(len(each.slots) for each in prefills[-1]) > _PREFILL_TOKENS:
                    prefills.append([])
                prefills[-1].append(prompt)
            waiting[0].slots = cache.take(most_tokens)
            admitted.append(waiting.popleft())
        for prompts in prefills:
            stream = Prefill(cache, self._rope, [each.tokens for each in prompts], [each.slots for each in prompts])
            for prompt, hidden in zip(prompts, self._forward(stream)[stream.last_tokens], strict=True):
                prompt.hidden = hidden
        return admitted

    def _decode(self, cache: Cache, running: Sequence[_Draft]) -> None:
        # Completions are admitted in order, so those of one prompt are neighbours.
        distinct = {draft.text: draft for draft in running}
        families: dict[_Prompt, list[Indices]] = {}
        for draft in distinct.values():
            families.setdefault(draft.prompt, []).append(draft.slots[: len(draft.tokens)])
        places = {text: place for place, text in enumerate(distinct)}
        stream = Decode(
            cache,
            self._rope,
            tokens=[draft.tokens[-1] for draft in distinct.values()],
            prompts=[prompt.slots for prompt in families],
            families=list(families.values()),
            writes=[(draft.slots[len(draft.tokens) - 1], places[draft.text]) for draft in running],
        )
        for text, hidden in zip(distinct, self._forward(stream), strict=True):
            text.hidden = hidden

    def _extend(self, running: Sequence[_Draft], sampling: Sampling) -> None:
        longer: defaultdict[tuple[_Text, int], _Text] = defaultdict(_Text)
        for start in range(0, len(running), _DRAW_ROWS):
            drafts = running[start : start + _DRAW_ROWS]
            places = {text: place for place, text in enumerate(dict.fromkeys(draft.text for draft in drafts))}
            logits = self._head.all_logits(torch.stack([text.hidden for text in places]))
            if len(places) < len(drafts):
                logits = logits[[places[draft.text] for draft in drafts]]
            drawn = draw(logits, sampling, [each.source for each in drafts], [len(each.tokens) for each in drafts])
            for draft, token, log_prob in zip(drafts, *drawn, strict=True):
                draft.text = longer[draft.text, token]
                draft.tokens.append(token)
                draft.log_probs.append(log_prob)
                if token in sampling.end_tokens:
                    draft.finished = True
                elif sampling.should_stop and len(draft.tokens) >= sampling.min_new_tokens:
                    draft.finished = sampling.should_stop(draft.tokens)

    def _retire(self, cache: Cache, running: Sequence[_Draft], most_tokens: int) -> list[_Draft]:
        """Frees the slots of the completions that have ended, and gives the others."""
        going_on = []
        for draft in running:
            if not draft.finished and len(draft.tokens) < most_tokens:
                going_on.append(draft)
                continue
            cache.release(draft.slots)
            draft.prompt.unfinished -= 1
            if not draft.prompt.unfinished:
                cache.release(draft.prompt.slots)
        return going_on

    def _forward(self, stream: Stream) -> Tensor:
        if self._lockstep:
            self._anyone_busy(True)
        progress.advance()
        hidden: Tensor = self._model(stream)
        return hidden.squeeze(1)

    def _anyone_busy(self, busy: bool) -> bool:
        count = torch.tensor(int(busy), device=self._device)
        dist.all_reduce(count)
        return bool(count)
