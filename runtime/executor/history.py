"""What each start of a run leaves behind: copies of the files that it ran, and a line of history.jsonl."""

import json
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from distrl.compiler.plan.file import plan_to_json
from distrl.compiler.plan.plan import Plan
from distrl.runtime import redaction
from distrl.runtime.checkpoint.fingerprints import python_files
from distrl.runtime.executor.folder import HISTORY, RunFolder
from distrl.runtime.executor.masked_copies import masked_line, masked_source, python_secrets
from distrl.runtime.files import unused, write_atomically, writing
from distrl.runtime.workers.shipping import read_bundles


@dataclass(frozen=True)
class SpecFiles:
    """What a plan was compiled from, secrets and all."""

    texts: Mapping[Path, str] = field(default_factory=dict, repr=False)  # the spec first, then its imports
    settings: Sequence[str] = field(default=(), repr=False)
    secrets: Collection[str] = field(default=(), repr=False)


class History:
    """It reads the user's files at once, since they may be edited while the workers start."""

    def __init__(self, folder: RunFolder, plan: Plan, spec: SpecFiles | None = None) -> None:
        self._folder, self._spec = folder, spec or SpecFiles()
        bundles = read_bundles(python_files(plan)).values()
        self._code = {Path(path): it.decode(errors="surrogateescape") for each in bundles for path, it in each.items()}
        self._copies: dict[str, str | None] | None = None

    def record(self, plan: Plan, after_step: int, changes: list[str], origin: Mapping[str, Any] | None) -> None:
        """A restart after a fault gets a line too, and shares the copies of its start."""
        secrets = {*self._spec.secrets, *redaction.known()}
        secrets.update(secret for text in self._code.values() for secret in python_secrets(text))
        is_restart, lines = self._copies is not None, self._folder.path / HISTORY
        with writing(self._folder.path):
            self._copies = self._copies or self._copy(plan, secrets)
            earlier = lines.read_bytes().splitlines() if lines.exists() else []
            line = {
                "start": len(earlier) + 1,
                "time": datetime.now().astimezone().isoformat(timespec="seconds"),
                "after_step": after_step,
                "changes": [masked_line(change, secrets) for change in changes],
                "set": [masked_line(setting, secrets) for setting in self._spec.settings],
                **self._copies,
                **({"restart": True} if is_restart else {}),
                **({"branched_from": origin} if origin else {}),
            }
            write_atomically(lines, b"\n".join([*earlier, json.dumps(line).encode(), b""]))

    def _copy(self, plan: Plan, secrets: Collection[str]) -> dict[str, str | None]:
        """The files keep their places relative to each other, so that their imports still hold."""
        texts = {Path(os.path.abspath(path)): text for path, text in {**self._spec.texts, **self._code}.items()}
        root = os.path.commonpath([path.parent for path in texts] or [Path("/")])
        start = unused(self._folder.path / "history", "start-{}")
        start.mkdir(parents=True)
        write_atomically(start / "plan.json", plan_to_json(plan))
        copies = {path: start / "files" / path.relative_to(root) for path in texts}
        for path, copy in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(copy, masked_source(texts[path], secrets).encode(errors="surrogateescape"))
        spec = next(iter(copies.values())).relative_to(self._folder.path) if self._spec.texts else None
        return {"folder": str(start.relative_to(self._folder.path)), "spec": str(spec) if spec else None}


def copy_history(run: Path, before_step: int, target: Path) -> None:
    """Of the starts that led to a step, and for a run that is a branch itself, of those before it."""
    kept, folders = [], [str(path.relative_to(run)) for path in run.glob("history/origin-*")]
    for line in (run / HISTORY).read_bytes().splitlines() if (run / HISTORY).is_file() else ():
        with suppress(ValueError, KeyError, TypeError):  # a damaged line, or someone's note
            if (start := json.loads(line))["after_step"] < before_step:
                folders.append(f"history/{Path(start['folder']).name}")
                kept.append(line + b"\n")
    target.mkdir(parents=True)
    write_atomically(target / HISTORY, b"".join(kept))
    for folder in set(folders):
        if (run / folder).is_dir():
            shutil.copytree(run / folder, target / folder)
