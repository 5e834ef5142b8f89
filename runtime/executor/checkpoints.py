"""A run's checkpoints. One is written under a hidden name and renamed when it is whole, so a kill loses none."""

import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distrl.compiler.plan.file import PlanFileError, plan_to_json, read_plan
from distrl.compiler.plan.plan import Plan
from distrl.runtime.engine.weights.checkpoint import verify_checkpoint
from distrl.runtime.errors import InputError, RunError

FORMAT_VERSION = 1
_PUBLISHED = re.compile(r"step-(\d+)")
_FIELDS = ("step", "draws", "data_rows", "fingerprints")
_HIDDEN = ".partial-"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    path: Path  # it has a folder for each stored role
    plan: Plan
    step: int
    draws: dict[str, int]  # batches taken from each data source
    data_rows: dict[str, int]
    fingerprints: dict[str, str] = field(default_factory=dict)

    def verify(self) -> None:
        for folder in json.loads((self.path / "state.json").read_bytes())["folders"]:
            verify_checkpoint(self.path / folder)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        state = json.loads((path / "state.json").read_bytes())
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} has format {state['format_version']}, from a newer distrl than this one")
        if state.pop("checksum") != _checksum(state, (path / "plan.json").read_bytes()):
            raise ValueError("state.json or plan.json has changed since it was written")
        if missing := sorted(set(state["folders"]) - set(_folders(path))):
            raise ValueError(f"its folder `{missing[0]}` is missing")
        fields = {name: state[name] for name in _FIELDS}
        return Checkpoint(path=path, plan=read_plan(path / "plan.json"), **fields)
    except (OSError, ValueError, KeyError, TypeError, PlanFileError) as error:
        raise InputError(f"the checkpoint {path} is damaged: {error}") from None


class CheckpointStore:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def published(self) -> list[Path]:
        """Oldest first."""
        steps = {int(it[1]): path for path in self.folder.glob("step-*") if (it := _PUBLISHED.fullmatch(path.name))}
        return [steps[step] for step in sorted(steps)]

    def begin(self, step: int) -> Path:
        # A name of its own, since a killed driver's workers may write for a moment longer.
        path = self.folder / f"{_HIDDEN}{step}-{uuid.uuid4().hex[:8]}"
        with writing(self.folder):
            path.mkdir(parents=True)
        return path

    def publish(self, checkpoint: Checkpoint) -> Path:
        path, plan = checkpoint.path, plan_to_json(checkpoint.plan).encode()
        state: dict[str, Any] = {"format_version": FORMAT_VERSION, "folders": _folders(path)}
        state |= {name: getattr(checkpoint, name) for name in _FIELDS}
        with writing(self.folder):
            write_durably(path / "plan.json", plan)
            write_durably(path / "state.json", json.dumps(state | {"checksum": _checksum(state, plan)}).encode())
            for folder in [*state["folders"], ""]:
                _flush(path / folder)
            final = path.rename(self.folder / f"step-{checkpoint.step:06d}")
            _flush(self.folder)
            keep = checkpoint.plan.experiment.checkpoint.keep
            for old in self.published()[:-keep] if keep else []:
                # Renamed first, so that a checkpoint's name never stands for half of one.
                shutil.rmtree(old.rename(self.folder / f"{_HIDDEN}{old.name}"), ignore_errors=True)
        return final

    def clear_partial(self) -> None:
        for path in self.folder.glob(f"{_HIDDEN}*"):
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {error.filename or place}: {error.strerror or error}") from None


def write_durably(file: Path, content: bytes) -> None:
    file.write_bytes(content)
    _flush(file)


def _folders(path: Path) -> list[str]:
    return sorted(folder.name for folder in path.iterdir() if folder.is_dir())


def _checksum(state: dict[str, Any], plan: bytes) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode() + plan)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
