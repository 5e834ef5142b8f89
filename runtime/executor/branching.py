"""Starts a new run from a checkpoint of an old one, which is only read.

The new run has branched once it has a checkpoint of its own. Until then, the same command does it all again.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.runs import folder_of, is_remote
from distrl.runtime.checkpoint.copying import copy_checkpoint, is_self_contained, verify_copy
from distrl.runtime.checkpoint.manifest import Checkpoint, read_checkpoint
from distrl.runtime.checkpoint.resume import require_fit
from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.executor.folder import METRICS, RunFolder
from distrl.runtime.executor.history import copy_history
from distrl.runtime.executor.observer import Observer
from distrl.runtime.files import begins, refuse_foreign, shown, unused, write_atomically, writing
from distrl.runtime.remote_runs import fetch_run, fetch_weights

_ORIGIN = "origin.json"
_BEGINNING = rb'\{"format_version": \d+, "branched_from": '


@dataclass(frozen=True)
class Branch:
    run: Path
    step: int | None = None  # None is the newest
    url: str | None = None  # of which `run` is then the local copy

    @classmethod
    def at(cls, place: str, step: int | None) -> "Branch":
        return cls(folder_of(place), step, place.rstrip("/") if is_remote(place) else None)

    def require_apart(self, out: Path) -> None:
        """Before `out` is opened, which writes into it."""
        if out.resolve().is_relative_to(self.run.resolve()):
            raise InputError(f"a branch leaves {self.run} as it is, so give `--out` a folder outside it")

    def start(self, folder: RunFolder, plan: Plan, observer: Observer) -> Checkpoint | None:
        """Gives the old checkpoint if only the workers can reach all its parts: they must load it and save it anew."""
        if self._has_branched(folder):
            return None
        refuse_foreign([folder.path / _ORIGIN], lambda path: begins(path, _BEGINNING), "Give `--out` another folder")
        folder.check_owner(plan)
        if self.url:
            fetch_run(self.url, records=True)
        path = self._find()
        if self.url:
            fetch_weights(self.url, path)
        with reading_origin(path):
            old = read_checkpoint(path)
            experiment = replace(old.plan.experiment, name=plan.experiment.name)
            renamed = replace(old, plan=replace(old.plan, experiment=experiment), interim=False)
            require_fit(renamed, plan, "A branch may change only what a resume may, and the experiment's name")
            observer.note(f"branching from step {old.step} of {self.url or shown(self.run)}")
            with writing(folder.path):
                # The checkpoint comes first, since the old run may soon remove it, and is published last.
                copy = copy_checkpoint(renamed, folder.checkpoints) if is_self_contained(old) else None
        if copy:
            verify_copy(copy, path)
        with writing(folder.path):
            folder.begin(plan, 0)
            self._copy_records(folder, old)
        if copy is None:
            return renamed
        folder.checkpoints.publish(copy)
        return None

    @property
    def _place(self) -> str:
        return self.url or str(self.run.resolve())

    def _has_branched(self, folder: RunFolder) -> bool:
        origin, has_checkpoint = origin_of(folder), bool(folder.checkpoints.published())
        if origin is None and (has_checkpoint or (folder.path / METRICS).exists()):
            raise InputError(f"{folder.path} already holds a run. Give `--out` another folder for the branch")
        if origin is None or not has_checkpoint:
            return False
        if origin["run"] != self._place or self.step not in (None, origin["step"]):
            raise InputError(
                f"{folder.path} already holds a branch from step {origin['step']} of {origin['run']}. "
                "Leave out `--from` to resume it, or give `--out` another folder"
            )
        return True

    def _find(self) -> Path:
        if not self.run.is_dir():
            raise InputError(f"`--from` needs a run's folder, and {self.run} is no folder")
        steps = CheckpointStore(self.run.absolute()).by_step()
        if steps and self.step in (None, *steps):
            return steps[max(steps) if self.step is None else self.step]
        if not steps:
            raise InputError(f"{self.run} has no checkpoint to branch from. `--from` takes the run's own folder")
        raise InputError(f"{self.run} has no checkpoint of step {self.step}. {_those_of(self.run)}")

    def _copy_records(self, folder: RunFolder, old: Checkpoint) -> None:
        history = unused(folder.path / "history", "origin-{}")
        copy_history(self.run, old.step, history)
        origin = {"run": self._place, "experiment": old.plan.experiment.name, "step": old.step}
        origin["history"] = str(history.relative_to(folder.path))
        write_atomically(folder.path / _ORIGIN, json.dumps({"format_version": 1, "branched_from": origin}))
        folder.copy_lines(self.run, old.step)
        if not self.run.is_dir():
            raise InputError(f"{self.run} was removed while it was read")


def origin_of(folder: RunFolder) -> dict[str, Any] | None:
    """None for a run that is no branch."""
    file = folder.path / _ORIGIN
    if not begins(file, _BEGINNING):
        return None
    try:
        origin = json.loads(file.read_bytes())["branched_from"]
        return {key: origin[key] for key in ("run", "experiment", "step", "history")}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: {error}. Move it away, and resume without `--from`") from None


def refuse_unfinished(folder: RunFolder) -> None:
    """For a folder without a checkpoint, whose run would otherwise start at step 1."""
    if origin := origin_of(folder):
        raise InputError(
            f"{folder.path} is a branch that has no checkpoint of its own yet. "
            f"Add `--from {origin['run']} --at {origin['step']}`, or give `--out` another folder"
        )


@contextmanager
def reading_origin(checkpoint: Path) -> Iterator[None]:
    """A run renames a checkpoint before it removes any file, so one that is still there was read whole."""
    try:
        yield
    except (RunError, OSError):
        if checkpoint.exists():
            raise
    if not checkpoint.exists():
        raise InputError(f"{checkpoint} was removed while it was read. {_those_of(checkpoint.parents[1])}")


def _those_of(run: Path) -> str:
    steps = ", ".join(map(str, CheckpointStore(run).by_step()))
    return f"The steps that have one: {steps}" if steps else "The run has no other"
