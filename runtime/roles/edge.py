"""One rank of either side of a role with an edge."""

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

from distrl.compiler.plan.calls import Infer, Train
from distrl.runtime.batch import Placed, RowSource
from distrl.runtime.edge.connection import Address
from distrl.runtime.edge.ends import EdgeEngine
from distrl.runtime.edge.middle import CloudEngine
from distrl.runtime.errors import RunError
from distrl.runtime.roles.edge_parts import put_in_place
from distrl.runtime.roles.model import ModelWorker
from distrl.runtime.roles.reports import TrainReport
from distrl.runtime.roles.trainer import TrainerWorker
from distrl.runtime.weights.storage import on_every_rank


class _SideWorker(ModelWorker):
    def leave_mark(self, mark: Path) -> str | None:
        """Makes a folder that all of this side's ranks must see, or says why it cannot."""
        try:
            self._on_first_rank(mark.parent, partial(mark.mkdir, parents=True))
        except RunError as error:
            return str(error)
        hosts = sorted({host for host in on_every_rank(lambda: self.sees(mark)) if host})
        return f"{', '.join(hosts)} does not share {mark.parent} with the first node of its side" if hosts else None

    def remove_mark(self, mark: Path) -> None:
        self._on_first_rank(mark.parent, lambda: mark.rmdir() if mark.exists() else None)

    def save_part(self, checkpoint: Path, part: Path, kept: Collection[str]) -> None:
        """`part` is its path in the end. It goes into the driver's unpublished `checkpoint`, if that exists here."""
        seed = self.plan.experiment.seed
        if all(on_every_rank(checkpoint.exists)):
            self.engine.save(checkpoint / part.name, seed)
            return
        draft = checkpoint.with_name(f".draft-{part.name}")
        self._on_first_rank(draft, partial(shutil.rmtree, draft, ignore_errors=True))
        self.engine.save(draft, seed)
        self._on_first_rank(part, partial(put_in_place, draft, part, kept))

    def _on_first_rank(self, place: Path, write: Callable[[], object]) -> None:
        def explained() -> None:
            try:
                if self.rank == 0:
                    write()
            except OSError as error:
                raise RunError(f"cannot write {place} on {self.host}: {error.strerror or error}") from None

        on_every_rank(explained)


class EdgeWorker(_SideWorker, TrainerWorker):
    engine: EdgeEngine

    def connect(self, listeners: Mapping[tuple[int, str], Address], key: bytes) -> None:
        self.engine.connect(listeners, key)

    def infer(self, call: Infer, rows: RowSource) -> Placed | None:
        scores = super().infer(call, rows)
        self.engine.release()
        return scores

    def train(self, call: Train, rows: RowSource, inputs: Mapping[str, RowSource], lr: float) -> TrainReport | None:
        report = super().train(call, rows, inputs, lr)
        self.engine.release()
        return report

    def _build_engine(self) -> EdgeEngine:
        return EdgeEngine(self.role, self.model, self.plan.experiment.seed, self.device)

    def _replicas(self) -> Sequence[int]:
        return self.engine.served


class CloudWorker(_SideWorker):
    engine: CloudEngine

    def listen(self, key: bytes) -> dict[tuple[int, str], Address]:
        return self.engine.listen(self.host, key)

    def accept(self) -> None:
        self.engine.accept()

    def serve(self) -> None:
        self.engine.serve()

    def _build_engine(self) -> CloudEngine:
        return CloudEngine(self.role, self.model, self.plan.experiment.seed, self.device)
