"""Where our attention can serve a model, it decodes with the native engine's scheduler and paged cache."""

from dataclasses import replace

from torch import Tensor

from distrl.compiler.plan.architecture import Dense, Layer, patterned
from distrl.compiler.plan.paging import pages_for
from distrl.runtime.engine.packed import PackedBatch
from distrl.runtime.engine.transformers.engine import TransformersEngine
from distrl.runtime.generation.native.cache import Cache, CacheSize
from distrl.runtime.generation.native.runner import Runner
from distrl.runtime.generation.native.sampler import Sampler
from distrl.runtime.generation.native.scheduler import Scheduler
from distrl.runtime.generation.protocol import Completion, Endings, Request
from distrl.runtime.kernels.paged_attention import paged_attention_for


class PagedDecoding:
    rope = None  # the model turns its own queries and keys

    def __init__(self, engine: TransformersEngine, sampler: Sampler, endings: Endings, cache_tokens: int) -> None:
        self._engine, self._sampler, self.device = engine, sampler, engine.device
        self._pages = pages_for(cache_tokens)
        self._scheduler = Scheduler(self._pages, endings, merge=True)
        # The cache has a layer for each call of attention that the start-up check saw.
        mixers = engine.network.attention.kinds
        kinds, pattern = patterned(Layer(mixer, Dense(width=1)) for mixer in mixers)
        self._architecture = replace(engine.model.architecture, kinds=kinds, pattern=pattern)
        oddest = max((mixer.head_size for mixer in mixers), key=lambda size: size % 16)
        self._kernel = paged_attention_for(engine.device, engine.dtype, oddest, engine.kernels.fused)
        self._runner: Runner | None = None

    @staticmethod
    def serves(engine: TransformersEngine) -> bool:
        return engine.packs and engine.network.tail is not None

    def shortfalls(self) -> list[str]:
        return []

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def busy(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running)

    def step(self, version: int) -> list[Completion]:
        scheduler = self._scheduler
        if self._runner is None:
            size = CacheSize(self._pages, slots=0, tp=1, records_experts=False)
            cache = Cache(self._kernel, self._architecture, size, self._engine.dtype, self.device)
            self._runner = Runner(self, cache, self._sampler, None, None)
        if chunks := scheduler.next_prefill():
            ready = [chunk.sequence for chunk in chunks if chunk.is_last]
            return scheduler.extend(ready, self._runner.prefill(chunks), version)
        if not scheduler.running:
            return []
        steps, copies = scheduler.next_decode(1)
        return scheduler.extend(scheduler.running, self._runner.decode(scheduler.running, steps, copies), version)

    def abort(self, request: int) -> list[Completion]:
        return self._scheduler.abort(request)

    def drop_cache(self, free: bool) -> None:
        self._scheduler.drop_cache()
        if free:
            self._runner = None
            self._engine.network.attention.release()

    def hidden_states(self, inputs: PackedBatch) -> Tensor:
        with self._engine.timed(inputs):
            return self._engine.network.hidden(inputs)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._engine.network.logits(hidden)
