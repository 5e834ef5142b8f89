"""What a checkpoint holds, as its state.json and plan.json say it, in this format and in earlier ones."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from distrl.compiler.plan.file import PlanFileError, plan_to_json, read_plan
from distrl.compiler.plan.formats import Document, Format, NewerFormatError
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.runs import Merit, with_copies_in
from distrl.runtime.data.order import Place
from distrl.runtime.errors import InputError
from distrl.runtime.files import flush, write_durably
from distrl.runtime.weights.checkpoint import verify_checkpoint


class DamagedError(InputError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    path: Path  # it has a folder for each stored role
    plan: Plan
    step: int
    data: dict[str, Place] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)  # where the state of users' code is
    interim: bool = False  # saved by the clock or as the best, and so not among those that `keep` counts
    merit: Merit = field(default_factory=Merit)

    def verify(self) -> None:
        try:
            for folder in json.loads((self.path / "state.json").read_bytes())["folders"]:
                verify_checkpoint(self.path / folder)
        except InputError as error:
            raise DamagedError(str(error)) from None


def _count_rows(state: Document) -> None:
    """Format 1 counted batches, and a pass left out the rows that filled none."""
    state["data"] = {}
    for name, draws in state.pop("draws").items():
        if source := state["plan"]["data"].get(name):
            rows = state["data_rows"][name]
            batch = source["batch"] or rows
            passes, batches = divmod(draws, rows // batch)
            state["data"][name] = {"position": passes * rows + batches * batch, "rows": rows}


def _list_files(state: Document) -> None:
    of_a_role = ("__*.distcp", ".metadata", "common.pt", "manifest.json", "metadata.json")
    files = ["*.split.json", *(f"{folder}/{name}" for folder in state["folders"] for name in of_a_role)]
    state |= {"files": [], "patterns": files, "states": {}, "interim": False}


def _forget_digests(state: Document) -> None:
    """Format 2 had a digest that needed all rows in one process."""
    state["merit"] = []
    for place in state["data"].values():
        place["digest"] = None


_FORMAT = Format(3, {2: (_count_rows, _list_files), 3: (_forget_digests,)})


def read_checkpoint(path: Path) -> Checkpoint:
    with _reading(path):
        state = _read_state(path)
        if missing := sorted(set(state["folders"]) - set(_folders(path))):
            raise ValueError(f"its folder `{missing[0]}` is missing")
        if missing := [file for file in state["files"] if not (path / file).exists()]:
            raise ValueError(f"its file `{missing[0]}` is missing")
        fields = {name: state[name] for name in ("step", "fingerprints", "states", "interim")}
        data = {name: Place(**place) for name, place in state["data"].items()}
        plan = with_copies_in(path.absolute().parent.parent, read_plan(path / "plan.json"))
        return Checkpoint(path=path, plan=plan, data=data, merit=Merit(*state["merit"]), **fields)


def write_manifest(checkpoint: Checkpoint) -> None:
    """Once all else is in its folder."""
    path, plan = checkpoint.path, plan_to_json(checkpoint.plan).encode()
    state: Document = {"format_version": _FORMAT.version, "folders": _folders(path), "files": _files(path)}
    state |= {name: getattr(checkpoint, name) for name in ("step", "fingerprints", "states", "interim")}
    state["data"] = {name: asdict(place) for name, place in checkpoint.data.items()}
    state["merit"] = checkpoint.merit
    write_durably(path / "plan.json", plan)
    write_durably(path / "state.json", json.dumps(state | {"checksum": _checksum(state, plan)}).encode())
    for folder in [*state["folders"], ""]:
        flush(path / folder)


def own_files(path: Path) -> list[str]:
    """Without the manifest, and without what someone has put there."""
    with _reading(path):
        state = _read_state(path)
    patterns = state.get("patterns", ())
    return [*state["files"], *(file for file in _files(path) if any(fnmatchcase(file, it) for it in patterns))]


class Retention(NamedTuple):
    interim: bool
    untouched: bool  # it holds no file that distrl did not write


def retention_of(path: Path) -> Retention | None:
    """None for a folder that is no checkpoint which this release can read."""
    with suppress(InputError), _reading(path):
        state = _read_state(path)
        return Retention(state["interim"], _is_untouched(path, state))
    return None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except NewerFormatError as error:
        raise InputError(str(error)) from None
    except (OSError, ValueError, KeyError, TypeError, PlanFileError) as error:
        raise DamagedError(f"the checkpoint {path} is damaged: {error}") from None


def _read_state(path: Path) -> Document:
    state: Document = json.loads((path / "state.json").read_bytes())
    plan = (path / "plan.json").read_bytes()
    version = _FORMAT.version_of(state, path)
    if state.pop("checksum") != _checksum(state, plan):
        raise ValueError("state.json or plan.json has changed since it was written")
    if version < _FORMAT.version:
        state["plan"] = json.loads(plan)
        _FORMAT.upgrade(state, path)
    return state


def _is_untouched(path: Path, state: Document) -> bool:
    others = set(_files(path)) - {"plan.json", "state.json", *state["files"]}
    patterns = state.get("patterns", ())
    return not path.is_symlink() and all(any(fnmatchcase(file, it) for it in patterns) for file in others)


def _files(path: Path) -> list[str]:
    return sorted(it.relative_to(path).as_posix() for it in path.rglob("*") if it.is_symlink() or not it.is_dir())


def _folders(path: Path) -> list[str]:
    return sorted(folder.name for folder in path.iterdir() if folder.is_dir())


def _checksum(state: Document, plan: bytes) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode() + plan)
