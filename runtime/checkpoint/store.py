"""A run's checkpoints. One is written under a hidden name and renamed when it is whole, so a kill loses none."""

import re
import shutil
import uuid
from pathlib import Path

from distrl.compiler.plan.experiment import Checkpoints
from distrl.compiler.plan.runs import best_by_ranking, checkpoints_of
from distrl.runtime.checkpoint.manifest import Checkpoint, retention_of, write_manifest
from distrl.runtime.files import flush, writing

_HIDDEN = ".partial-"
_UNFINISHED = re.compile(rf"{re.escape(_HIDDEN)}(step-)?[0-9]+(-[0-9a-f]{{8}})?")


class CheckpointStore:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def published(self) -> list[Path]:
        """Oldest first."""
        return list(self.by_step().values())

    def by_step(self) -> dict[int, Path]:
        return checkpoints_of(self.folder.parent)

    def path_of(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def begin(self, step: int) -> Path:
        # A name of its own, since a killed driver's workers may write for a moment longer.
        path = self.folder / f"{_HIDDEN}{step}-{uuid.uuid4().hex[:8]}"
        with writing(self.folder):
            path.mkdir(parents=True)
        return path

    def publish(self, checkpoint: Checkpoint) -> Path:
        with writing(self.folder):
            write_manifest(checkpoint)
            final = checkpoint.path.rename(self.path_of(checkpoint.step))
            flush(self.folder)
            for old in self._surplus(checkpoint.plan.experiment.checkpoint, final):
                # Renamed first, so that a checkpoint's name never stands for half of one.
                shutil.rmtree(old.rename(self.folder / f"{_HIDDEN}{old.name}"), ignore_errors=True)
        return final

    def clear_partial(self) -> None:
        for path in self.folder.glob(f"{_HIDDEN}*"):
            if _UNFINISHED.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    def _surplus(self, wanted: Checkpoints, newest: Path) -> list[Path]:
        """Never one that is not ours, or that holds a file which is not."""
        # With every one kept and no best, only the last but one can be an interim.
        looked_at = self.published()[0 if wanted.keep or wanted.best else -2 :]
        ours = {path: it for path in looked_at if (it := retention_of(path))}
        counted = [path for path, it in ours.items() if not it.interim]
        kept = {newest, *best_by_ranking(ours).values(), *counted[-(wanted.keep or 0) :]}
        return [path for path, it in ours.items() if path not in kept and it.untouched]
