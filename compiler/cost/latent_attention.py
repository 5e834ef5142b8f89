"""The cost of latent attention."""

from collections.abc import Iterator

from distrl.compiler.cost.attention import SoftmaxCost
from distrl.compiler.cost.base import Effort, Matrix, Rank, Width
from distrl.compiler.plan.architecture import Architecture, LatentAttention
from distrl.compiler.plan.paging import GATHERED_TOKENS

_LAUNCHES = 25


class LatentAttentionCost(SoftmaxCost):
    def __init__(self, kind: LatentAttention, architecture: Architecture, rank: Rank) -> None:
        super().__init__(architecture, rank)
        self.kind, self._cp = kind, rank.parallel.cp
        self.queries = self.keys = self.size * kind.heads * kind.kernel_width / self.tp
        self.cached = self.size * (kind.latent_size + kind.rotary_size)  # on every tp rank
        self.shared_with_cp = 2 * self.keys
        self._values = self.size * kind.heads * kind.value_size / self.tp
        self._narrow = self.size * kind.query_rank * self.share + self.cached

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        hidden, kind = self.architecture.hidden, self.kind
        return (
            *([Matrix(hidden, kind.query_rank, None, adapted=False)] if kind.query_rank else []),
            Matrix(kind.query_rank or hidden, kind.heads * (kind.plain_size + kind.rotary_size), "outputs"),
            Matrix(hidden, kind.latent_size + kind.rotary_size, None, adapted=False),
            Matrix(kind.latent_size, kind.heads * (kind.plain_size + kind.value_size), "outputs", adapted=False),
            Matrix(kind.heads * kind.value_size, hidden, "inputs"),
        )

    @property
    def vectors(self) -> int:
        return self.kind.query_rank + self.kind.latent_size

    def widths(self) -> Iterator[Width]:
        yield Width("tp", self.kind.heads, "{value} heads do not divide by {split}", ("heads",))

    def mixing_flops(self, keys: float) -> float:
        return 2 * keys * self.kind.heads * (self.kind.plain_size + self.kind.rotary_size + self.kind.value_size)

    def effort(self, tokens: float) -> Effort:
        return self._effort(tokens, 9 * self.queries / self.size, _LAUNCHES)

    def decoding_bytes(self, keys: float) -> float:
        if self.rank.kernels.fused:  # a block of 16 heads reads the latents, and later blocks mostly find them cached
            return keys * self.cached * max(1, self.kind.heads / self.tp / 32)
        return keys * (4 * self.cached + 20 * self.kind.heads / self.tp)  # a copy, two products, and the scores

    @property
    def saved(self) -> float:
        heads = 2 * self.queries + 2 * self.keys * self._cp + self._values + 4 * self.kind.heads / self.tp
        return heads + 2 * self._narrow

    @property
    def forward(self) -> float:
        return 3 * self.queries + (3 + 2 * self._cp) * self.keys + 2 * self._narrow + self.hidden

    @property
    def backward(self) -> float:
        return 3 * self.queries + 8 * self.keys * self._cp

    def prefill_workspace(self, new: int, earlier: int, rows: int, length: int) -> float:
        """The cached tokens are expanded too."""
        return super().prefill_workspace(new, earlier, rows, length) + 1.5 * earlier * self.keys

    def decoding_workspace(self, rows: int, length: int) -> float:
        heads, tokens = self.kind.heads / self.tp, min(rows * length, max(GATHERED_TOKENS, length))
        return self.unfused * tokens * (self.cached + 12 * heads + 32) + 6 * rows * heads * self.cached
