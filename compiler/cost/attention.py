"""The cost of attention."""

from collections.abc import Iterator

from distrl.compiler.cost.base import Effort, Matrix, MixerCost, Rank, Width, norm_bytes
from distrl.compiler.plan.architecture import Architecture, Attention
from distrl.compiler.plan.kernels import KEY_COPIES, SEQUENCE_PADDING

_PLAIN_LAUNCHES = 14  # of a gate, and of norms and RoPE outside the fused kernel


class SoftmaxCost(MixerCost):
    """What follows from the attention kernels, whatever makes their inputs."""

    queries: float  # bytes of the rank's heads, for each token
    keys: float

    def workspace(self, tokens: int, keys: int, rows: int, length: int, backward: bool) -> float:
        cp = self.rank.parallel.cp
        own, is_gathered = tokens / cp, keys > tokens or cp > 1
        if not self.rank.kernels.varlen_attention:  # a key for each head, and a mask where a span has earlier keys
            mask = self.size * min(own, length) * length if is_gathered or self.seen(length) < length else 0
            return (8 if backward else 3) * tokens * self.queries + mask
        budget = KEY_COPIES * (tokens + SEQUENCE_PADDING)
        # Each of a cp rank's two pieces also reads the start of the row that it begins in.
        seen = min(keys - tokens + min(own + 2 * length * (cp > 1), 1.5 * tokens), budget)
        gathered = 2 * seen * self.keys * is_gathered
        if not backward:
            return gathered
        # The kernel takes an fp32 gradient for padded queries, and 16-bit ones of keys and values for each head.
        spread = min(rows * SEQUENCE_PADDING + seen * (self.keys < self.queries), budget)
        return 2 * (own + spread) * self.queries + 2 * gathered

    def prefill_workspace(self, new: int, earlier: int, rows: int, length: int) -> float:
        copies, tokens = 4 * (earlier + new) * self.keys, earlier + new
        if self.rank.kernels.varlen_attention or self.rank.on_cpu:
            return copies
        return copies + self.workspace(tokens, 2 * tokens, rows, length, backward=False)


class AttentionCost(SoftmaxCost):
    def __init__(self, kind: Attention, architecture: Architecture, rank: Rank) -> None:
        super().__init__(architecture, rank)
        self.kind, self._cp = kind, rank.parallel.cp
        self._width = kind.heads * kind.head_size
        self._qkv_width = self._width * (1 + kind.gated) + 2 * kind.kv_heads * kind.head_size
        # Where tp is above the KV head count, ranks hold copies of a head.
        own_keys = self.size * max(1, kind.kv_heads // self.tp) * kind.head_size
        self.queries, self.keys = self.size * self._width / self.tp, own_keys
        self.cached = self.shared_with_cp = 2 * own_keys
        self._mixed = self.queries + 2 * self.keys
        self._is_partial = bool(architecture.rope and architecture.rope.channels < kind.head_size)
        # Every rank then gathers the whole qkv projection, and copies that.
        self._gathered = 2 * self.size * self._qkv_width * (self.tp > kind.kv_heads)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        hidden, kind = self.architecture.hidden, self.kind
        qkv = Matrix(hidden, self._qkv_width, "outputs", kind.qkv_bias)
        return qkv, Matrix(self._width, hidden, "inputs", kind.out_bias)

    @property
    def vectors(self) -> int:
        return 2 * self.kind.head_size * self.kind.qk_norm

    @property
    def largest_matrix(self) -> int:
        """gpt2 keeps queries, keys and values in one."""
        width = self._width * (1 + self.kind.gated) if self.architecture.rope else self._qkv_width
        return self.architecture.hidden * width

    def widths(self) -> Iterator[Width]:
        kind = self.kind
        yield Width("tp", kind.heads, "{value} heads do not divide by {split}", ("heads",))
        yield Width("tp", kind.kv_heads, "{value} KV heads and {split} divide neither way", ("kv_heads",), True)
        if kind.heads % self.tp == 0 and self.tp % kind.kv_heads == 0:
            message = f"the keys' and values' width, 2 x {kind.kv_heads:,} KV heads x {kind.head_size:,} = "
            message += "{value}, does not divide by {split}"
            yield Width("tp", 2 * kind.kv_heads * kind.head_size, message, ("kv_heads", "head_size"))

    def seen(self, keys: float) -> float:
        return min(keys, self.kind.window or keys)

    def mixing_flops(self, keys: float) -> float:
        return 4 * self.seen(keys) * self._width

    def effort(self, tokens: float) -> Effort:
        is_plain = self._is_partial or self.kind.gated
        return self._effort(tokens, (8 if is_plain else 2) * self._qkv_width / self.tp, _PLAIN_LAUNCHES * is_plain)

    @property
    def saved(self) -> float:
        rotates, cp = self.architecture.rope is not None, self._cp
        fused = self.rank.kernels.fused and not self._is_partial
        total = 2 * self.queries + 4 * self.kind.heads / self.tp  # with its output, and the softmax's sums
        if self.rank.on_cpu and cp > 1:  # a rank's two pieces of a row each select all the keys up to their end
            total += 2 * self.keys * (cp + 0.5)
        elif cp > 1 or (fused and rotates):
            total += 2 * self.keys * cp + (0 if rotates else 2 * self.keys)
        else:  # the values are a view of the projection's output, and so is all that is not rotated
            total += self._mixed + (self.keys if rotates else -self.queries)
        if self.kind.qk_norm:
            total += self._mixed if fused else norm_bytes(self.queries + self.keys, self.architecture, self.rank)
        return total + 2 * self.queries * self.kind.gated

    @property
    def saved_selectively(self) -> float:
        return self._mixed + self.queries * (1 + self.kind.gated) if self.rank.on_cpu else self.saved

    @property
    def forward(self) -> float:
        copies = 2 + 2 * (self.unfused or self._is_partial) + self.rank.lora + self.kind.gated
        return copies * self._mixed + self.queries + 2 * self.keys * (self._cp + 1) + self.hidden + self._gathered

    @property
    def backward(self) -> float:
        return (3 + 2 * self.kind.gated) * self.queries + 8 * self.keys * self._cp + self._gathered

    def decoding_workspace(self, rows: int, length: int) -> float:
        """The plain kernel gathers one layer's keys and values for all rows."""
        return 0.0 if self.rank.kernels.fused or self.rank.on_cpu else 1.2 * rows * length * self.cached
