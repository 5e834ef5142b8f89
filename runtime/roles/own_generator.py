"""What the generators of both training engines have in common: they can live in their policy's processes."""

from distrl.compiler.plan.calls import Generate, Sync, Value
from distrl.compiler.plan.paging import pool_tokens
from distrl.runtime.health.stopwatch import PassTimes
from distrl.runtime.health.timings import ComputeTiming
from distrl.runtime.roles.generator import GeneratorWorker
from distrl.runtime.weights.slices import Views
from distrl.runtime.weights.transport import Channel


class OwnGeneratorWorker(GeneratorWorker):
    stopwatch: PassTimes | None

    def receive(self, call: Sync, step: int) -> None:
        if call.source not in self.links:
            self.links[call.source] = self._link(Channel.within_world(self.device), call.source, self.name)
        super().receive(call, step)

    def timings(self) -> list[ComputeTiming]:
        return self.stopwatch.timings() if self.stopwatch else []

    def _samples(self) -> list[Value]:
        return [it.result for it in self.plan.calls if isinstance(it, Generate) and it.role == self.name and it.result]

    def _pool_tokens(self) -> int:
        return pool_tokens(self.generation.cache_tokens, self.role.parallel.dp, self._samples())

    def _source(self, policy: str) -> Views:
        colocated = self.plan.model_roles[policy].processes == self.role.processes
        views: Views = self.colocated(policy).engine.changing_weights(to_write=False) if colocated else []
        return views
