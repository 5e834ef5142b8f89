"""One rank of a generator whose model transformers computes. Nothing here imports Megatron."""

from distrl.runtime.engine.transformers.engine import TransformersEngine
from distrl.runtime.generation.protocol import Detokenize, Generator, Sampling
from distrl.runtime.generation.transformers.generator import TransformersGenerator
from distrl.runtime.generation.transformers.paged import PagedDecoding
from distrl.runtime.health.stopwatch import LayerStopwatch
from distrl.runtime.roles.own_generator import OwnGeneratorWorker


class TransformersGeneratorWorker(OwnGeneratorWorker):
    def missing_kernels(self) -> list[str]:
        return super().missing_kernels() + self._shortfalls

    def _start(self, sampling: Sampling, detokenize: Detokenize) -> Generator:
        owner = self.generation.shares_weights_with
        shared = self.colocated(owner).engine if owner else None
        engine = TransformersEngine(self.role, self.model, self.plan.experiment.seed, self.device, shared)
        # Pages are allocated ahead, for what the calls need. A model's own cache grows up to the budget.
        budget = self._pool_tokens() if PagedDecoding.serves(engine) else self.generation.cache_tokens
        generator = TransformersGenerator(engine, sampling, detokenize, budget)
        self.stopwatch = LayerStopwatch(engine) if self.plan.health else None
        self._shortfalls = generator.decoding.shortfalls()
        return generator
