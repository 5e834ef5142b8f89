"""The cost of a mixture of experts, which are taken to be evenly loaded."""

from collections.abc import Iterator

from distrl.compiler.cost.base import INDEX_BYTES, Effort, FeedForwardCost, Matrix, Product, Rank, Width
from distrl.compiler.cost.dense import DenseCost
from distrl.compiler.plan.architecture import Architecture, Experts
from distrl.compiler.plan.paging import in_lockstep

_LAUNCHES, _LAUNCHES_PER_EXPERT, _SHARED_LAUNCHES = 25, 4, 5


class ExpertsCost(FeedForwardCost):
    def __init__(self, kind: Experts, architecture: Architecture, rank: Rank) -> None:
        super().__init__(architecture, rank)
        self.kind, self._shards = kind, rank.parallel.expert_tp
        self._shared = DenseCost(kind.shared, architecture, rank) if kind.shared else None
        self._travels = not rank.generates or in_lockstep(rank.parallel)
        self._routed = kind.top_k * self.share * (self._shards if self._travels else 1)  # rows
        self._inner = self._routed * self.size * kind.width / self._shards
        self._up, self._rows = 2 * self._inner, self._routed * self.hidden
        self.pinned = INDEX_BYTES * 6 * self._routed

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        router = Matrix(self.architecture.hidden, self.kind.count + self.kind.shared_gate, None, adapted=False)
        return router, *(self._shared.matrices if self._shared else ())

    @property
    def expert_parameters(self) -> int:
        each = 3 * self.architecture.hidden * self.kind.width // self._shards
        return self.kind.count // self.rank.parallel.ep * each

    @property
    def largest_matrix(self) -> int:
        return max(self.architecture.hidden * self.kind.width, self._shared.largest_matrix if self._shared else 0)

    def widths(self) -> Iterator[Width]:
        yield Width("ep", self.kind.count, "{value} experts do not divide by {split}", ("experts",))
        yield Width("expert_tp", self.kind.width, "an expert's ffn = {value} does not divide by {split}", ("ffn",))
        yield from self._shared.widths() if self._shared else ()

    def flops(self, keys: float) -> float:
        return super().flops(keys) + 6 * self.kind.top_k * self.architecture.hidden * self.kind.width

    def effort(self, tokens: float) -> Effort:
        kind, hidden, shards, ep = self.kind, self.architecture.hidden, self._shards, self.rank.parallel.ep
        ranks, chosen, local = ep * shards, tokens * self.share * kind.top_k, kind.count / ep
        stays = not self._travels  # every rank has all tokens, and takes those of its own experts
        routed = chosen * (1 / ep if stays else shards)
        busy = max(1.0, local * (1 - (1 - 1 / local) ** routed))  # those that get a token
        travels, width, grouped = ranks > 1 and not stays, kind.width / shards, self.rank.kernels.grouped_experts
        shared = self._shared.effort(tokens) if self._shared else Effort((), 0.0)
        own = Product(routed / busy, hidden, 2 * width, busy), Product(routed / busy, width, hidden, busy)
        return Effort(
            products=shared.products + own,
            values=shared.values + chosen * hidden * (7 * shards if travels else 3) + 3 * routed * width,
            launches=_LAUNCHES + _LAUNCHES_PER_EXPERT * busy * (not grouped) + _SHARED_LAUNCHES * bool(self._shared),
            gathers=shared.gathers + ((tokens * self.hidden, ranks),) * (2 * stays),
            exchanges=((routed * self.hidden, ranks),) * (2 * travels),
            stalls=travels or not grouped,
        )

    @property
    def saved(self) -> float:
        router = self.share * 8 * self.kind.count + 8 * self._routed
        shared = self._shared.saved + self.stream * self.kind.shared_gate if self._shared else 0.0
        return router + self._up + (0 if self.rank.lora else self._inner + self._rows) + shared

    @property
    def forward(self) -> float:
        others = self.share * 12 * self.kind.count + self.pinned + self.unfused * 4 * self._inner
        own = self._up + self._inner + (4 if self._travels else 2) * self._rows + self.stream + others
        return max(own, self._shared.forward + self.stream) if self._shared else own

    @property
    def backward(self) -> float:
        own = 3 * self.stream + self._up + max(3 * self._rows, self._inner + self.unfused * 6 * self._inner)
        return max(own, self._shared.backward) + self.stream if self._shared else own
