"""Fills a newly built model."""

from collections import Counter
from typing import TYPE_CHECKING

from distrl.runtime import progress
from distrl.runtime.engine.weights.holding import held_pieces, parameters_of, view
from distrl.runtime.engine.weights.initial import InitialWeights
from distrl.runtime.errors import InputError

if TYPE_CHECKING:
    from distrl.runtime.engine.engine import Engine

_PADDED = ("embedding.word_embeddings.weight", "output_layer.weight")


def load_weights(engine: "Engine", seed: int) -> None:
    initial = InitialWeights(engine.model, engine.role, engine.maths, seed)
    parameters = parameters_of(engine)
    filled: Counter[tuple[int, str]] = Counter()
    for piece in held_pieces(engine):
        progress.advance()
        view(parameters, piece).copy_(initial.read(piece))
        filled[piece.chunk, piece.parameter] += piece.rows
    for (chunk, name), parameter in parameters.items():
        rest = parameter.detach()[filled[chunk, name] :]
        if len(rest) and name not in _PADDED:
            raise InputError(f"the role's settings add `{name}`, which a {engine.model.shape.family} model lacks")
        rest.zero_()
