"""A rank's parameters as slices of canonical tensors, and the ways in which the table cuts those."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from distrl.compiler.families.registry import names_of
from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.placement import Parallel
from distrl.runtime.weights.slices import TensorSlice

FIXED = "choice_bias"  # a router's: it is in fp32 whatever the role's dtype, and only a source ever sets it
Start = Literal["normal", "ones", "zeros", "uniform"]


@dataclass(frozen=True, slots=True)
class Shard:
    """Consecutive whole rows of one of a rank's parameters, and the slice of a canonical tensor that they hold."""

    slice: TensorSlice
    chunk: int  # among this rank's
    parameter: str
    row: int
    transposed: bool  # the canonical tensor is [in, out], where Megatron's is [out, in]
    start: Start  # its values in a model without a source
    expert: int = 0  # among those whose matrices its parameter holds, one after another

    @property
    def rows(self) -> int:
        return self.slice.size[self.transposed]

    @property
    def is_adapter(self) -> bool:
        return self.parameter.endswith((".lora_a", ".lora_b"))

    @property
    def is_fixed(self) -> bool:
        return self.parameter.endswith(FIXED)


@dataclass(frozen=True)
class MeshCoordinate:
    """A rank's place on the axes that divide weights. Ranks in equal coordinates hold equal shards."""

    tp: int = 0
    pp: int = 0
    ep: int = 0
    expert_tp: int = 0


@dataclass(frozen=True)
class Run:
    """Consecutive output features of a canonical linear layer, which has `total` of them."""

    module: str
    total: int
    first: int
    count: int


def share(total: int, rank: int, ranks: int) -> range:
    return range(total // ranks * rank, total // ranks * (rank + 1))


class ShardMaker:
    """For one chunk of one rank."""

    def __init__(
        self, architecture: Architecture, lora_rank: int, parallel: Parallel, coordinate: MeshCoordinate, chunk: int
    ) -> None:
        self.parallel, self.coordinate, self.hidden = parallel, coordinate, architecture.hidden
        self.names, self._norm, self._rank, self._chunk = names_of(architecture), architecture.norm, lora_rank, chunk

    def cut(self, runs: list[Run]) -> list[Run]:
        """This tp rank's equal share of the runs, laid end to end."""
        own = share(sum(run.count for run in runs), self.coordinate.tp, self.parallel.tp)
        kept, at = [], 0
        for run in runs:
            first, stop = max(at, own.start), min(at + run.count, own.stop)
            if first < stop:
                kept.append(replace(run, first=run.first + first - at, count=stop - first))
            at += run.count
        return kept

    def linear(
        self,
        ours: str,
        runs: list[Run],
        inputs: int,
        columns: range | None = None,
        bias: bool = False,
        adapter: str | None = None,
    ) -> Iterator[Shard]:
        """`adapter` names LoRA's first matrix, which all the runs share."""
        rank, columns = self._rank if adapter else 0, columns or range(inputs)
        flipped, row = self.names.transposed, 0
        for run in runs:
            slice_ = TensorSlice(
                f"{run.module}.weight", (run.total, inputs), (run.first, columns.start), (run.count, len(columns))
            )
            yield Shard(slice_.flipped() if flipped else slice_, self._chunk, f"{ours}.weight", row, flipped, "normal")
            if bias:
                slice_ = TensorSlice(f"{run.module}.bias", (run.total,), (run.first,), (run.count,))
                yield Shard(slice_, self._chunk, f"{ours}.bias", row, False, "zeros")
            if rank:
                slice_ = TensorSlice(
                    f"{run.module}.lora_B.weight", (run.total, rank), (run.first, 0), (run.count, rank)
                )
                yield Shard(slice_, self._chunk, f"{ours}.lora_b", row, False, "zeros")
            row += run.count
        if rank:
            slice_ = TensorSlice(f"{adapter}.lora_A.weight", (rank, inputs), (0, columns.start), (rank, len(columns)))
            yield Shard(slice_, self._chunk, f"{ours}.lora_a", 0, False, "uniform")

    def output(self, ours: str, theirs: str, inputs: int, bias: bool = False) -> Iterator[Shard]:
        """A projection back to the residual stream, which tp cuts by its inputs."""
        columns = share(inputs, self.coordinate.tp, self.parallel.tp)
        return self.linear(ours, [Run(theirs, self.hidden, 0, self.hidden)], inputs, columns, bias, theirs)

    def rows(self, ours: str, runs: list[Run], rest: tuple[int, ...], start: Start) -> Iterator[Shard]:
        """Of tensors that the runs name in full, and whose further axes have the sizes `rest`."""
        row = 0
        for run in runs:
            whole = TensorSlice.whole(run.module, (run.total, *rest))
            yield Shard(whole.narrow(0, run.first, run.count), self._chunk, ours, row, False, start)
            row += run.count

    def norm(self, ours: str, theirs: str, size: int) -> Iterator[Shard]:
        start: Start = "zeros" if self._norm == "zero_centred_rms" else "ones"
        yield self.whole(f"{ours}.weight", f"{theirs}.weight", size, start=start)
        if self._norm == "layer":
            yield self.whole(f"{ours}.bias", f"{theirs}.bias", size, start="zeros")

    def whole(self, ours: str, theirs: str, *shape: int, start: Start = "normal") -> Shard:
        return Shard(TensorSlice.whole(theirs, shape), self._chunk, ours, 0, False, start)
