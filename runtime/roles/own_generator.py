"""What the generators of both training engines have in common: they can live in their policy's processes."""

from distrl.compiler.plan.calls import Value
from distrl.compiler.plan.paging import in_flight, pool_tokens
from distrl.runtime.health.stopwatch import PassTimes
from distrl.runtime.health.timings import ComputeTiming
from distrl.runtime.roles.generator import GeneratorWorker


class OwnGeneratorWorker(GeneratorWorker):
    stopwatch: PassTimes | None

    def timings(self) -> list[ComputeTiming]:
        return self.stopwatch.timings() if self.stopwatch else []

    def _samples(self) -> list[Value]:
        return in_flight(self.plan.calls, self.name)

    def _pool_tokens(self) -> int:
        return pool_tokens(self.generation.cache_tokens, self.role.parallel.dp, self._samples())
