"""One rank of a role that holds a model."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from distrl.compiler.plan.calls import Infer
from distrl.compiler.plan.plan import Plan
from distrl.runtime.algorithms.batching import shares
from distrl.runtime.batch import Batch, Placed, Ragged, RowSource
from distrl.runtime.columns import GROUP, LENGTH, SCORES, SHARED, TARGETS, TOKENS, TRAINED
from distrl.runtime.engine.engine import Engine
from distrl.runtime.errors import InputError
from distrl.runtime.health.laps import Lap
from distrl.runtime.health.stopwatch import Stopwatch
from distrl.runtime.progress import PEER_TIMEOUT
from distrl.runtime.sequences import Row
from distrl.runtime.weights.checkpoint import load_checkpoint, save_checkpoint
from distrl.runtime.weights.storage import on_every_rank
from distrl.runtime.weights.sync import Link
from distrl.runtime.workers.worker import Worker

# Every rank reads these for all rows, and so agrees on the shares without a word. The rest it reads for its own.
SIZE_COLUMNS = (LENGTH, TRAINED, GROUP, SHARED)
ROW_COLUMNS = (*SIZE_COLUMNS, TOKENS, TARGETS)


class ModelWorker(Worker):
    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__()
        self.plan, self.name = plan, name
        self.role = plan.model_roles[name]
        self.model = plan.model_of(name)
        self.links: dict[str, Link] = {}
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=PEER_TIMEOUT)
        _reset_peak_memory(self.device)
        self.engine: Engine = self._build_engine()
        self.stopwatch = Stopwatch(self.engine) if plan.health else None

    def infer(self, call: Infer, rows: RowSource) -> Placed | None:
        share = self.own_share(rows.fetch(columns=SIZE_COLUMNS), range(len(rows)))
        scores = self.engine.infer(engine_rows(rows.fetch(share, ROW_COLUMNS)), call.temperature)
        if scores is None:
            return None
        return Placed(Batch({SCORES: Ragged.from_rows(scores, torch.float32)}), share)

    def own_share(self, sizes: Batch, rows: Sequence[int], whole_groups: bool = False) -> list[int]:
        costs = (sizes[LENGTH] - sizes[SHARED]).tolist()
        every_share = shares(rows, costs, sizes[GROUP].tolist(), self.role.parallel.dp, whole_groups)
        return [row for replica in self._replicas() for row in every_share[replica]]

    def open_link(self, policy: str, generator: str, address: tuple[str, int], key: str) -> None:
        sending = self.name == policy
        roles = self.plan.model_roles
        timeout = PEER_TIMEOUT.total_seconds()
        link = Link(*address, key, sending, roles[policy], roles[generator], self.engine, timeout)
        self.links[generator if sending else policy] = link

    def save(self, checkpoint: Path, step: int) -> None:
        save_checkpoint(self.engine, checkpoint / self.name, self.plan.experiment.seed)

    def load(self, checkpoint: Path) -> None:
        load_checkpoint(self.engine, checkpoint / self.name)

    def load_parts(self, folders: Sequence[Path]) -> None:
        def look() -> None:
            if missing := [folder for folder in folders if not folder.is_dir()]:
                raise InputError(f"`{self.name}` needs {missing[0]} to resume. Copy it to that path on {self.host}")

        on_every_rank(look)
        load_checkpoint(self.engine, *folders)

    def sees(self, file: Path) -> str | None:
        """Gives this rank's host if the file is not on its disk."""
        return None if file.exists() else self.host

    def park(self) -> None:
        self.engine.park()

    def laps(self) -> list[Lap]:
        return self.stopwatch.laps() if self.stopwatch else []

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else 0

    def close(self) -> None:
        self.links.clear()
        self.engine.close()

    def _build_engine(self) -> Engine:
        owner = self.role.generation.shares_weights_with if self.role.generation else None
        shared = self.colocated(owner).engine if owner else None
        return Engine(self.role, self.model, self.plan.experiment.seed, self.device, shared)

    def _replicas(self) -> Sequence[int]:
        """Those whose rows this rank takes."""
        return [self.engine.dp_rank]


def engine_rows(batch: Batch) -> list[Row]:
    columns = (batch[TOKENS], batch[TARGETS], batch[GROUP].tolist(), batch[SHARED].tolist())
    return [Row(*fields) for fields in zip(*columns, strict=True)]


def _reset_peak_memory(device: torch.device) -> None:
    """A process may have served an earlier run."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):  # some sandboxes refuse it, and the peak is then the process's
            Path("/proc/self/clear_refs").write_text("5")
