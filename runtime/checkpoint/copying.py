"""Copies a checkpoint into another run."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from distrl.runtime.checkpoint.manifest import Checkpoint, DamagedError, own_files
from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.errors import InputError
from distrl.runtime.files import flush
from distrl.runtime.weights.checkpoint import verify_checkpoint


def is_self_contained(checkpoint: Checkpoint) -> bool:
    """The parts of a role with an edge, and state that stays on a site, may be on disks that the driver cannot see."""
    on_site = any(Path(stem).is_absolute() for stem in checkpoint.states.get("stems", {}).values())
    return not on_site and not any(checkpoint.path.glob("*.split.json"))


def copy_checkpoint(checkpoint: Checkpoint, store: CheckpointStore) -> Checkpoint:
    """The copy is yet to be published."""
    copy = replace(checkpoint, path=store.begin(checkpoint.step))
    for name in own_files(checkpoint.path):
        source, target = checkpoint.path / name, copy.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(source, target)
    return copy


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """For a file that is never written again. A link takes no time or room."""
    try:
        os.link(source, target)
    except OSError:  # another disk
        shutil.copyfile(source, target)
        flush(Path(target))


def verify_copy(copy: Checkpoint, source: Path) -> None:
    """It reads every byte, which may take longer than the source lasts."""
    try:
        for folder in filter(Path.is_dir, copy.path.iterdir()):
            verify_checkpoint(folder)
    except InputError as error:
        raise DamagedError(str(error).replace(str(copy.path), str(source))) from None
