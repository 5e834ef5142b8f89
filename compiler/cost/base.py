"""What every kind of mixer and of feed-forward must say of its cost."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.kernels import Kernels
from distrl.compiler.plan.placement import Parallel

INDEX_BYTES = 8


class Rank(NamedTuple):
    """How one rank runs its layers."""

    parallel: Parallel = Parallel()
    kernels: Kernels = Kernels()
    size: int = 4  # of a value, in bytes
    on_cpu: bool = False
    generates: bool = False
    lora: bool = False


class Matrix(NamedTuple):
    """A whole projection that every token passes."""

    inputs: int
    outputs: int
    cut: Literal["inputs", "outputs"] | None  # by tp
    bias: bool = False
    adapted: bool = True  # by LoRA

    def local(self, tp: int) -> tuple[int, int]:
        return self.inputs // (tp if self.cut == "inputs" else 1), self.outputs // (tp if self.cut == "outputs" else 1)


class Product(NamedTuple):
    rows: float
    inputs: float
    outputs: float
    times: float = 1.0


class Effort(NamedTuple):
    """Of one forward pass, without attention's own arithmetic."""

    products: tuple[Product, ...]  # the last gives the output
    values: float  # that other kernels read and write
    launches: float = 0.0  # beyond those of a plain layer
    gathers: tuple[tuple[float, int], ...] = ()  # bytes, and ranks
    exchanges: tuple[tuple[float, int], ...] = ()  # all-to-all
    stalls: bool = False  # the host waits for the device


class Width(NamedTuple):
    """Something that one of the parallel sizes must divide."""

    size: Literal["tp", "ep", "expert_tp"]
    value: int
    message: str  # with {value} and {split}
    model_keys: tuple[str, ...] = ()  # of the spec's model
    either_way: bool = False  # it may divide the size instead


class Cost(ABC):
    """Bytes are for each of the rank's tokens."""

    def __init__(self, architecture: Architecture, rank: Rank) -> None:
        self.architecture, self.rank, self.size, self.tp = architecture, rank, rank.size, rank.parallel.tp
        # Sequence parallelism gives each tp rank a share of the tokens between projections. A generator has none.
        self.share = 1 if rank.generates else 1 / self.tp
        self.hidden = rank.size * architecture.hidden
        self.stream = self.hidden * self.share
        self.unfused = int(not rank.kernels.fused)

    @property
    @abstractmethod
    def matrices(self) -> tuple[Matrix, ...]: ...

    @abstractmethod
    def widths(self) -> Iterator[Width]: ...

    @property
    def vectors(self) -> int:
        """The rank's parameters beside the matrices and their biases."""
        return 0

    @property
    def expert_parameters(self) -> int:
        return 0

    @cached_property
    def parameters(self) -> int:
        """Without the experts'."""
        sides = [(*each.local(self.tp), each.bias) for each in self.matrices]
        return self.vectors + sum((inputs + bias) * outputs for inputs, outputs, bias in sides)

    @cached_property
    def adapted_widths(self) -> int:
        """LoRA's parameters for each unit of its rank."""
        return sum(sum(each.local(self.tp)) for each in self.matrices if each.adapted)

    @property
    def largest_matrix(self) -> int:
        """Of those that are stored whole on the hub."""
        return max(each.inputs * each.outputs for each in self.matrices)

    def flops(self, keys: float) -> float:
        """Of the whole layer's half, for one token that sees `keys`."""
        return 2 * sum(each.inputs * each.outputs for each in self.matrices)

    @abstractmethod
    def effort(self, tokens: float) -> Effort: ...

    @property
    @abstractmethod
    def saved(self) -> float:
        """For the backward pass."""

    @property
    @abstractmethod
    def forward(self) -> float:
        """At the worst moment of a pass without gradients."""

    @property
    @abstractmethod
    def backward(self) -> float:
        """Beyond what is saved, in either direction."""

    def _effort(self, tokens: float, values: float, launches: float = 0.0) -> Effort:
        """Of the matrices, between tp's gather and its scatter."""
        products = (Product(tokens * (1 if it.cut else self.share), *it.local(self.tp)) for it in self.matrices)
        return Effort(tuple(products), tokens * values, launches, ((tokens * self.hidden, self.tp),) * 2)


class MixerCost(Cost):
    cached = 0  # bytes in the KV cache, for each token
    state = 0  # bytes that a generator keeps for each row
    shared_with_cp = 0.0  # bytes of each token that every cp rank needs

    def seen(self, keys: float) -> float:
        """Of that many earlier tokens, those that one reads."""
        return keys

    @abstractmethod
    def mixing_flops(self, keys: float) -> float:
        """Of all tp ranks, for one token."""

    def flops(self, keys: float) -> float:
        return super().flops(keys) + self.mixing_flops(keys)

    def decoding_bytes(self, keys: float) -> float:
        """Of traffic, for one new token."""
        return self.seen(keys) * self.cached * (1 if self.rank.kernels.fused or self.rank.on_cpu else 3)

    @property
    def saved_selectively(self) -> float:
        """Under `recompute = selective`."""
        return self.saved

    @abstractmethod
    def workspace(self, tokens: int, keys: int, rows: int, length: int, backward: bool) -> float:
        """In all, for one pass on a GPU. `keys` counts a shared prompt once for each of its samples."""

    @abstractmethod
    def prefill_workspace(self, new: int, earlier: int, rows: int, length: int) -> float:
        """In all, for a pass over `new` tokens that reads `earlier` ones from the cache."""

    @abstractmethod
    def decoding_workspace(self, rows: int, length: int) -> float: ...


class FeedForwardCost(Cost):
    pinned = 0.0  # bytes that neither recomputation nor offload takes away


def norm_bytes(inputs: float, architecture: Architecture, rank: Rank) -> float:
    """A fused norm saves its input. In 16 bits a CPU's RMSNorm is not fused, and saves two fp32 tensors."""
    if architecture.norm == "zero_centred_rms" and rank.size == 2 and not rank.kernels.fused:
        return 4 * inputs
    return inputs * (4 if rank.on_cpu and rank.size == 2 and architecture.norm != "layer" else 1)
