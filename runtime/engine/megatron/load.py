"""Fills a newly built model."""

from collections import Counter

from distrl.runtime import progress
from distrl.runtime.engine.megatron.holding import Holder, held_shards, parameters_of, view
from distrl.runtime.errors import InputError
from distrl.runtime.weights.initial import InitialWeights

_PADDED = ("embedding.word_embeddings.weight", "output_layer.weight")


def load_weights(engine: Holder, seed: int) -> None:
    initial = InitialWeights(engine.model, engine.role, seed)
    parameters = parameters_of(engine)
    filled: Counter[tuple[int, str]] = Counter()
    for shard in held_shards(engine):
        progress.advance()
        view(parameters, shard).copy_(initial.read(shard))
        filled[shard.chunk, shard.parameter] += shard.rows
    for (chunk, name), parameter in parameters.items():
        rest = parameter.detach()[filled[chunk, name] :]
        if len(rest) and name not in _PADDED:
            raise InputError(f"the role's settings add `{name}`, which a {engine.model.shape.family} model lacks")
        rest.zero_()
