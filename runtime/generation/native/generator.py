"""The native engine: the scheduler decides, and the runner computes."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from distrl.compiler.plan.paging import DECODE_ROWS, decodes_in_graphs, in_lockstep, pages_for
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.engine.megatron.holding import changing_weights
from distrl.runtime.errors import InputError
from distrl.runtime.generation.native.cache import Cache, CacheSize
from distrl.runtime.generation.native.fused import FusedPass, can_fuse
from distrl.runtime.generation.native.graphs import Capture, Graphs, Pass, cuda_capture
from distrl.runtime.generation.native.runner import Fused, Runner
from distrl.runtime.generation.native.sampler import Sampler
from distrl.runtime.generation.native.scheduler import Scheduler
from distrl.runtime.generation.protocol import Completion, Detokenize, Endings, Request, Sampling
from distrl.runtime.kernels.paged_attention import (
    CpuPagedAttention,
    PlainPagedAttention,
    paged_attention_for,
)
from distrl.runtime.weights.slices import Views

# Decoding steps between the host's reads of a GPU. A row that ends among them is computed for the rest in vain.
_BURST = 16


class NativeGenerator:
    def __init__(
        self,
        model: Engine,
        sampling: Sampling,
        detokenize: Detokenize,
        cache_tokens: int,
        slots: int = DECODE_ROWS,
        timed: Callable[[Pass], Pass] | None = None,
        kernel: PlainPagedAttention | None = None,
        capture: Callable[[], Capture] | None = None,
    ) -> None:
        """The device decides `kernel` and `capture`, unless they are given. `timed` wraps a fused decoding pass.

        A recurrent model keeps the states of `slots` rows.
        """
        shape, parallel, kernels = model.model.shape, model.role.parallel, model.part.kernels
        self.model, self._cache_tokens, self._version = model, cache_tokens, 0
        self._kernel = kernel or paged_attention_for(model.device, model.dtype, shape.head_size, kernels.fused)
        self._sampler = Sampler(sampling, shape.vocab, model.device)
        self._lockstep = in_lockstep(parallel)
        if capture is None and model.device.type == "cuda" and decodes_in_graphs(kernels, model.architecture, parallel):
            capture = cuda_capture
        longest = pages_for(min(shape.context, self._cache_tokens))
        self.graphs = Graphs(capture, longest, model.device) if capture else None
        pages, slots = pages_for(self._cache_tokens), slots if model.architecture.is_recurrent else 0
        self.scheduler = Scheduler(pages, Endings(sampling, detokenize), merge=self.graphs is None, slots=slots)
        self._cache_size = CacheSize(pages, slots, parallel.tp, model.role.replays_routing)
        self._timed = timed
        self._runner: Runner | None = None

    def submit(self, request: Request) -> None:
        length = len(request.prompt)
        if not length:
            raise InputError("a prompt has no tokens, so there is nothing to continue")
        self.model.check_tokens([torch.tensor(request.prompt)], request.max_new_tokens - 1)
        whole, context = length + request.max_new_tokens, self.model.model.shape.context
        sizes = f"a prompt of {length} tokens and {request.max_new_tokens} new ones"
        if whole > self._cache_tokens:
            raise InputError(f"{sizes} do not fit in `cache_tokens` = {self._cache_tokens}")
        if self.graphs and whole - 1 > context:  # the last token is never read
            raise InputError(f"{sizes} do not fit in the model's `context` of {context}")
        self.scheduler.add(request)

    def busy(self) -> bool:
        busy = bool(self.scheduler.waiting or self.scheduler.running)
        if not self._lockstep:
            return busy
        count = torch.tensor(int(busy), device=self.model.device)
        dist.all_reduce(count)
        return bool(count)

    def step(self) -> list[Completion]:
        """Prefill comes first, since decoding costs less for each row the more rows it has."""
        scheduler, runner = self.scheduler, self.runner()
        with self.model.active(), torch.no_grad():
            if chunks := scheduler.next_prefill():
                ready = [chunk.sequence for chunk in chunks if chunk.is_last]
                return scheduler.extend(ready, runner.prefill(chunks), self._version)
            if scheduler.running:
                steps, copies = scheduler.next_decode(_BURST if self.graphs else 1)
                drawn = runner.decode(scheduler.running, steps, copies)
                return scheduler.extend(scheduler.running, drawn, self._version)
            if self._lockstep:
                runner.idle()
        return []

    def abort(self, request: int) -> list[Completion]:
        return self.scheduler.abort(request)

    def sleep(self) -> None:
        self.scheduler.drop_cache()
        self._runner = self.scheduler.experts_of = None
        self.model.park()

    def wake(self) -> None:
        self.runner()

    def weights(self) -> Views:
        return changing_weights(self.model)

    def weights_changed(self, version: int, keep_cache: bool = False) -> None:
        self._version = version
        if not keep_cache:
            self.scheduler.drop_cache()

    def close(self) -> None:
        self._runner = self.graphs = self.scheduler.experts_of = None
        self.model.close()

    def runner(self) -> Runner:
        """It wakes the generator."""
        if self._runner is None:
            self.model.wake()
            cache = Cache(self._kernel, self.model.architecture, self._cache_size, self.model.dtype, self.model.device)
            if self.graphs:
                self.graphs.bind(self.model.parameters() + cache.recorded())
            self.scheduler.experts_of = None if cache.experts is None else cache.experts_of
            fused = None
            if isinstance(self._kernel, CpuPagedAttention) and can_fuse(self.model):
                fused = Fused(run := FusedPass(self.model, cache), self._timed(run) if self._timed else run)
            self._runner = Runner(self.model, cache, self._sampler, self.graphs, fused)
        return self._runner
