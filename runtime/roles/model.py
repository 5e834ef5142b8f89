"""One rank of a role whose model an engine trains or scores with."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from distrl.compiler.plan.calls import Infer, Train
from distrl.compiler.plan.graph import environment_of, on_own_samples
from distrl.compiler.plan.plan import Plan
from distrl.runtime.algorithms.batching import shares
from distrl.runtime.algorithms.segments import Segments
from distrl.runtime.batch import Batch, Placed, Ragged, RowSource
from distrl.runtime.columns import EXPERTS, GROUP, LENGTH, SCORES, SEGMENTS, SHARED, TARGETS, TOKENS, TRAINED
from distrl.runtime.engine.protocol import TrainingEngine
from distrl.runtime.errors import InputError
from distrl.runtime.health.timings import ComputeTiming
from distrl.runtime.roles.engines import start_engine, stopwatch_for
from distrl.runtime.roles.rank import RankWorker
from distrl.runtime.sequences import Row
from distrl.runtime.weights.storage import on_every_rank

# Every rank reads these for all rows, and so agrees on the shares without a word. The rest it reads for its own.
SIZE_COLUMNS = (LENGTH, TRAINED, GROUP, SHARED)
ROW_COLUMNS = (*SIZE_COLUMNS, TOKENS, TARGETS)


class ModelWorker(RankWorker):
    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__(plan, name)
        self.engine: TrainingEngine = self._build_engine()
        self.stopwatch = stopwatch_for(self.model)(self.engine) if plan.health else None

    def infer(self, call: Infer, rows: RowSource) -> Placed | None:
        share = self.own_share(rows.fetch(columns=SIZE_COLUMNS), range(len(rows)))
        own = rows.fetch(share, self.row_columns(call))
        with nullcontext() if call.adapters else self.engine.without_adapters():
            scores = self.engine.infer(engine_rows(own), call.temperature, call.entropy)
        if scores is None:
            return None
        joined = Segments(own).joined(scores) if SEGMENTS in own else Ragged.from_rows(scores, torch.float32)
        return Placed(Batch({SCORES: joined}), share)

    def row_columns(self, call: Infer | Train) -> tuple[str, ...]:
        by_id = {each.id: each for each in self.plan.calls}
        replays = self.role.replays_routing and on_own_samples(by_id, call) and getattr(call, "adapters", True)
        return ROW_COLUMNS + (EXPERTS,) * replays + (SEGMENTS,) * bool(environment_of(by_id, call.rows))

    def own_share(self, sizes: Batch, rows: Sequence[int], whole_groups: bool = False) -> list[int]:
        costs = (sizes[LENGTH] - sizes[SHARED]).tolist()
        every_share = shares(rows, costs, sizes[GROUP].tolist(), self.role.parallel.dp, whole_groups)
        return [row for replica in self._replicas() for row in every_share[replica]]

    def save(self, checkpoint: Path, step: int) -> None:
        self.engine.save(checkpoint / self.name, self.plan.experiment.seed)

    def load_parts(self, folders: Sequence[Path]) -> None:
        def look() -> None:
            if missing := [folder for folder in folders if not folder.is_dir()]:
                raise InputError(f"`{self.name}` needs {missing[0]} to resume. Copy it to that path on {self.host}")

        on_every_rank(look)
        self.engine.load(*folders)

    def park(self, weights: bool = True) -> None:
        self.engine.park(weights)

    def missing_kernels(self) -> list[str]:
        return super().missing_kernels() + self.engine.shortfalls()

    def timings(self) -> list[ComputeTiming]:
        return self.stopwatch.timings() if self.stopwatch else []

    def close(self) -> None:
        super().close()
        self.engine.close()

    def _build_engine(self) -> TrainingEngine:
        return start_engine(self.role, self.model, self.plan.experiment.seed, self.device)

    def _replicas(self) -> Sequence[int]:
        """Those whose rows this rank takes."""
        return [self.engine.dp_rank]


def engine_rows(batch: Batch) -> list[Row]:
    """One for each row, or for each segment of an episode."""
    if SEGMENTS in batch:
        return Segments(batch).engine_rows()
    columns = [batch[TOKENS], batch[TARGETS], batch[GROUP].tolist(), batch[SHARED].tolist()]
    columns += [batch[EXPERTS]] if EXPERTS in batch.columns else []
    return [Row(*fields) for fields in zip(*columns, strict=True)]
