"""The native generator of the transformers engine. A start-up check chooses how it decodes."""

from typing import Protocol

import torch

from distrl.runtime.engine.transformers.engine import TransformersEngine
from distrl.runtime.errors import InputError
from distrl.runtime.generation.native.sampler import Sampler
from distrl.runtime.generation.protocol import Completion, Detokenize, Endings, Request, Sampling
from distrl.runtime.generation.transformers.paged import PagedDecoding
from distrl.runtime.generation.transformers.waves import WaveDecoding
from distrl.runtime.weights.slices import Views


class Decoding(Protocol):
    def shortfalls(self) -> list[str]:
        """How it is slower than the plan assumed."""

    def add(self, request: Request) -> None: ...

    def busy(self) -> bool: ...

    def step(self, version: int) -> list[Completion]: ...

    def abort(self, request: int) -> list[Completion]: ...

    def drop_cache(self, free: bool) -> None:
        """Open completions keep their tokens, and compute them again."""


class TransformersGenerator:
    def __init__(
        self, engine: TransformersEngine, sampling: Sampling, detokenize: Detokenize, cache_tokens: int
    ) -> None:
        self.engine, self._cache_tokens, self._version = engine, cache_tokens, 0
        kind = PagedDecoding if PagedDecoding.serves(engine) else WaveDecoding
        sampler = Sampler(sampling, engine.skeleton.vocab, engine.device)
        self.decoding: Decoding = kind(engine, sampler, Endings(sampling, detokenize), cache_tokens)

    def submit(self, request: Request) -> None:
        if not (length := len(request.prompt)):
            raise InputError("a prompt has no tokens, so there is nothing to continue")
        self.engine.check_tokens([torch.tensor(request.prompt)], request.max_new_tokens - 1)
        if length + request.max_new_tokens > self._cache_tokens:
            sizes = f"a prompt of {length} tokens and {request.max_new_tokens} new ones"
            raise InputError(f"{sizes} do not fit in `cache_tokens` = {self._cache_tokens}")
        self.decoding.add(request)

    def busy(self) -> bool:
        return self.decoding.busy()

    def step(self) -> list[Completion]:
        self.wake()
        with torch.no_grad():
            return self.decoding.step(self._version)

    def abort(self, request: int) -> list[Completion]:
        return self.decoding.abort(request)

    def sleep(self) -> None:
        self.decoding.drop_cache(free=True)
        self.engine.park()

    def wake(self) -> None:
        self.engine.wake()

    def weights(self) -> Views:
        return self.engine.changing_weights()

    def weights_changed(self, version: int, keep_cache: bool = False) -> None:
        self._version = version
        if not keep_cache:
            self.decoding.drop_cache(free=False)

    def close(self) -> None:
        self.decoding.drop_cache(free=True)
        self.engine.close()
