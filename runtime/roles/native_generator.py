"""One rank of a generator with the native engine."""

from distrl.compiler.plan.paging import state_slots
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.generation.native.generator import NativeGenerator
from distrl.runtime.generation.protocol import Detokenize, Generator, Sampling
from distrl.runtime.health.stopwatch import Stopwatch
from distrl.runtime.roles.own_generator import OwnGeneratorWorker


class NativeGeneratorWorker(OwnGeneratorWorker):
    def _start(self, sampling: Sampling, detokenize: Detokenize) -> Generator:
        owner = self.generation.shares_weights_with
        shared = self.colocated(owner).engine if owner else None
        engine = Engine(self.role, self.model, self.plan.experiment.seed, self.device, shared)
        self.stopwatch = stopwatch = Stopwatch(engine) if self.plan.health else None
        slots = state_slots(self.generation.cache_tokens, self.role.parallel.dp, self._samples())
        return NativeGenerator(
            engine, sampling, detokenize, self._pool_tokens(), slots, stopwatch.whole if stopwatch else None
        )
