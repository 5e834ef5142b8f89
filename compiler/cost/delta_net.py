"""The cost of a gated delta net."""

from collections.abc import Iterator

from distrl.compiler.cost.base import Effort, Matrix, MixerCost, Rank, Width
from distrl.compiler.plan.architecture import Architecture, DeltaNet
from distrl.compiler.plan.kernels import DELTA_CHUNK

_LAUNCHES = 90  # and one for each chunk


class DeltaNetCost(MixerCost):
    def __init__(self, kind: DeltaNet, architecture: Architecture, rank: Rank) -> None:
        super().__init__(architecture, rank)
        self.kind, self._heads = kind, kind.value_heads // self.tp
        self._channels = self.size * kind.channels // self.tp
        self._values = self.size * self._heads * kind.value_size
        self._memory = 4 * self._heads * kind.key_size * kind.value_size  # the state is fp32
        self.state = self._memory + (kind.taps - 1) * self._channels
        # In fp32, for each token of a chunk: one of each of the rule's kinds of tensor.
        self._chunked = 4 * self._heads * (kind.key_size + kind.value_size + DELTA_CHUNK) + self._memory / DELTA_CHUNK

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        hidden, kind = self.architecture.hidden, self.kind
        values = kind.value_heads * kind.value_size
        return Matrix(hidden, kind.channels + values + 2 * kind.value_heads, "outputs"), Matrix(
            values, hidden, "inputs"
        )

    @property
    def vectors(self) -> int:
        return self.kind.channels // self.tp * self.kind.taps + 2 * self._heads + self.kind.value_size

    def widths(self) -> Iterator[Width]:
        yield Width("tp", self.kind.key_heads, "the delta nets' {value} key heads do not divide by {split}")

    def mixing_flops(self, keys: float) -> float:
        return 7 * self.kind.value_heads * self.kind.key_size * self.kind.value_size

    def effort(self, tokens: float) -> Effort:
        """The backward pass computes the rule again, which is counted here."""
        return self._effort(
            tokens, (20 * self._channels + 24 * self._chunked) / self.size, _LAUNCHES + tokens / DELTA_CHUNK
        )

    def decoding_bytes(self, keys: float) -> float:
        return 10 * self.state  # it is gathered, decayed, read, written, read and put back

    @property
    def saved(self) -> float:
        return self._channels + 2 * self._values

    @property
    def forward(self) -> float:
        return (1 + self.rank.lora) * (self._channels + self._values) + self.hidden

    @property
    def backward(self) -> float:
        return 2 * (self._channels + self._values)

    def workspace(self, tokens: int, keys: int, rows: int, length: int, backward: bool) -> float:
        """A row can end one chunk early where it parts from another, and one at its own end."""
        padded = tokens + DELTA_CHUNK * min(2 * rows, tokens)
        convolution = tokens * self._channels * (self.kind.taps + 3 if backward else 2)
        return convolution + padded * self._chunked * (8 if backward else 4)

    def prefill_workspace(self, new: int, earlier: int, rows: int, length: int) -> float:
        return self.workspace(new, new, rows // 2 + 1, length, backward=False)

    def decoding_workspace(self, rows: int, length: int) -> float:
        return rows * (self.state + 4 * self.kind.taps * self._channels * 4 / self.size)
