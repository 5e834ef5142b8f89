"""One rank of a generator with the native engine."""

from distrl.compiler.plan.calls import Generate, Sync
from distrl.compiler.plan.paging import pool_tokens, state_slots
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.engine.megatron.holding import changing_weights
from distrl.runtime.generation.native.generator import NativeGenerator
from distrl.runtime.generation.protocol import Detokenize, Generator, Sampling
from distrl.runtime.health.stopwatch import Stopwatch
from distrl.runtime.health.timings import ComputeTiming
from distrl.runtime.roles.generator import GeneratorWorker
from distrl.runtime.weights.slices import Views
from distrl.runtime.weights.transport import Channel


class NativeGeneratorWorker(GeneratorWorker):
    def receive(self, call: Sync, step: int) -> None:
        if call.source not in self.links:
            self.links[call.source] = self._link(Channel.within_world(self.device), call.source, self.name)
        super().receive(call, step)

    def timings(self) -> list[ComputeTiming]:
        return self.stopwatch.timings() if self.stopwatch else []

    def _start(self, sampling: Sampling, detokenize: Detokenize) -> Generator:
        owner = self.generation.shares_weights_with
        shared = self.colocated(owner).engine if owner else None
        engine = Engine(self.role, self.model, self.plan.experiment.seed, self.device, shared)
        self.stopwatch = Stopwatch(engine) if self.plan.health else None
        samples = [
            it.result for it in self.plan.calls if isinstance(it, Generate) and it.role == self.name and it.result
        ]
        cache_tokens = pool_tokens(self.generation.cache_tokens, self.role.parallel.dp, samples)
        slots = state_slots(self.generation.cache_tokens, self.role.parallel.dp, samples)
        return NativeGenerator(
            engine, sampling, detokenize, cache_tokens, slots, self.stopwatch.whole if self.stopwatch else None
        )

    def _source(self, policy: str) -> Views:
        colocated = self.plan.model_roles[policy].processes == self.role.processes
        return changing_weights(self.colocated(policy).engine, to_write=False) if colocated else []
