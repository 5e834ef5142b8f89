"""Every pass runs on one packed batch of tokens, which knows which tokens come before each in its row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from distrl.compiler.plan.kernels import Kernels
from distrl.runtime.engine.rope import Rotary
from distrl.runtime.kernels.delta_rule import DeltaInputs, Forest, delta_rule
from distrl.runtime.kernels.padded_attention import PaddedAttention
from distrl.runtime.kernels.spans import AttentionMetadata, Scores
from distrl.runtime.kernels.varlen_attention import VarlenAttention


class AttentionCall(NamedTuple):
    layer: int
    scores: Scores
    kernels: Kernels


class PackedBatch:
    """The tokens that one rank feeds to the model, which hands it on to every layer."""

    decodes = False  # it has one token for each row, and all others are in a cache

    def __init__(self, tokens: Tensor, positions: Tensor, rotary: Rotary | None) -> None:
        self.tokens, self.positions = tokens, positions
        self.rotation = rotary.at(positions) if rotary else None
        self.routes: dict[int, Any] = {}  # of each layer's tokens to its experts, until it is recomputed
        self.replayed: Tensor | None = None  # the sampler's experts: [tokens, layers with experts, top k]

    def remember(self, layer: int, *new: Tensor) -> Sequence[Tensor]:
        """Takes what a layer caches of these tokens, and gives that for all the tokens that they attend to."""
        return new

    def attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes and gives [tokens, heads, head size]."""
        raise NotImplementedError

    def attend_latent(self, call: AttentionCall, query: Tensor, latent: Tensor, size: int) -> Tensor:
        """Where it `decodes`: the keys are the cached latents, and the values their first `size` channels."""
        raise NotImplementedError

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        raise NotImplementedError

    def note_experts(self, place: int, first: int, experts: Tensor) -> None:
        """Those that the tokens from `first` on go to, in the layer at that place among those with experts."""


class PackedRows(PackedBatch):
    """Whole rows, end to end. The cost follows each row's own length: no mask covers the batch."""

    def __init__(
        self, tokens: Tensor, positions: Tensor, rotary: Rotary | None, spans: Sequence[AttentionMetadata]
    ) -> None:
        """Under cp, a span's keys count through every rank's tokens, in rank order."""
        super().__init__(tokens, positions, rotary)
        self.spans = spans
        # Each expert's load so far, and for each token the targets that it predicts, which are what is counted.
        self.tally: tuple[Tensor, Tensor] | None = None
        self._kernel: VarlenAttention | PaddedAttention | None = None
        self._forest: Forest | None = None

    def attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._kernel is None:
            self._kernel = (VarlenAttention if call.kernels.varlen_attention else PaddedAttention)(
                self.spans, len(key), query.device
            )
        return self._kernel(query, key, value, call.scores)

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        return delta_rule(self.forest(inputs), inputs)[0]

    def note_experts(self, place: int, first: int, experts: Tensor) -> None:
        if self.tally:
            loads, weights = self.tally
            loads[place].index_add_(0, experts.flatten(), weights[first : first + len(experts)].flatten())

    def forest(self, inputs: DeltaInputs) -> Forest:
        if self._forest is None:
            runs = [(span.start, span.length, self._before(span)) for span in self.spans]
            self._forest = Forest(runs, inputs.filters.shape[-1], self.tokens.device)
        return self._forest

    def _before(self, span: AttentionMetadata) -> int | None:
        return int(span.keys[span.earlier - 1]) if span.earlier else None
