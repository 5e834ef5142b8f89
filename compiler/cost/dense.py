"""The cost of a dense feed-forward."""

from collections.abc import Iterator

from distrl.compiler.cost.base import Effort, FeedForwardCost, Matrix, Rank, Width
from distrl.compiler.plan.architecture import Architecture, Dense


class DenseCost(FeedForwardCost):
    def __init__(self, kind: Dense, architecture: Architecture, rank: Rank) -> None:
        super().__init__(architecture, rank)
        self.kind = kind
        self._up, self._inner = (self.size * width / self.tp for width in (kind.up_width, kind.width))

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        hidden, kind = self.architecture.hidden, self.kind
        return Matrix(hidden, kind.up_width, "outputs", kind.bias), Matrix(kind.width, hidden, "inputs", kind.bias)

    @property
    def largest_matrix(self) -> int:
        return self.architecture.hidden * self.kind.width

    def widths(self) -> Iterator[Width]:
        if self.architecture.experts:
            yield Width("tp", self.kind.width, "a dense or shared ffn of {value} does not divide by {split}")
        else:
            yield Width("tp", self.kind.width, "ffn = {value} does not divide by {split}", ("ffn",))

    def effort(self, tokens: float) -> Effort:
        return self._effort(tokens, (self.kind.up_width + self.kind.width) / self.tp)

    @property
    def saved(self) -> float:
        # A gate that is not fused also saves the opened gate.
        fused = self.rank.kernels.fused or self.kind.activation != "swiglu" or (self.rank.on_cpu and self.size == 4)
        return self._up + self._inner * (1 if fused else 2)

    @property
    def forward(self) -> float:
        return self.hidden + self._up + self._inner * (1 + self.unfused) + self._up * self.rank.lora

    @property
    def backward(self) -> float:
        return 2 * self.stream + 2 * self.hidden + self._up * (1 + self.rank.lora + self.unfused)
