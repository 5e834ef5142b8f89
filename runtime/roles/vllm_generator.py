"""One rank of a generator with the vLLM engine. Nothing here imports Megatron."""

from typing import TYPE_CHECKING

from distrl.compiler.plan.calls import Sync
from distrl.runtime import progress
from distrl.runtime.generation.protocol import Detokenize, Sampling
from distrl.runtime.generation.vllm.installed import choose_platform, require_vllm
from distrl.runtime.roles.generator import GeneratorWorker
from distrl.runtime.weights.config import settled
from distrl.runtime.weights.initial import InitialWeights
from distrl.runtime.weights.slices import Views
from distrl.runtime.weights.table import frozen, whole_shards

if TYPE_CHECKING:
    from distrl.runtime.generation.vllm.generator import VllmGenerator


class VllmGeneratorWorker(GeneratorWorker):
    generator: "VllmGenerator"

    def open_link(self, policy: str, generator: str, address: tuple[str, int], key: str) -> None:
        super().open_link(policy, generator, address, key)
        if self.role.lora:
            link = self._link(self.links[policy].channel, policy, generator, frozen)
            link.transfer([], self.generator.frozen_weights())

    def _start(self, sampling: Sampling, detokenize: Detokenize) -> "VllmGenerator":
        require_vllm(self.plan, f"on {self.host}")
        choose_platform(self.device.type)
        from distrl.runtime.generation.vllm.generator import VllmGenerator

        generator = VllmGenerator(self.role, self.model, sampling, detokenize, self.device, self.host)
        if not any(isinstance(call, Sync) and call.role == self.name for call in self.plan.calls):
            self._read_source(generator.weights())
            generator.weights_changed(0)
        return generator

    def _read_source(self, sink: Views) -> None:
        """A teacher has no policy to take its weights from."""
        if self.model.architecture.on_transformers:
            from distrl.runtime.generation.vllm.loading import transformers_source

            source = transformers_source(self.model, self.role)
            for slice_, tensor in sink:
                progress.advance()
                tensor.copy_(source.read(slice_))
            return
        initial = InitialWeights(settled(self.model), self.role, self.plan.experiment.seed)
        tensors = {slice_.name: tensor for slice_, tensor in sink}
        for shard in whole_shards(self.model.architecture, self.role):
            if shard.slice.name in tensors:
                progress.advance()
                tensors[shard.slice.name][shard.slice.index] = initial.read(shard)
