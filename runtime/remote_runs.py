"""A run's folder at a URL, with the layout of one on a disk.

A store renames nothing, so a checkpoint there counts once its state.json has arrived, which is sent last.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from distrl.compiler.plan.runs import COPIES, PUBLISHED, checkpoints_of, local_copy, split_url
from distrl.runtime.errors import InputError
from distrl.runtime.remote import filesystem, reaching

STATE = "state.json"
MANIFESTS = (STATE, "plan.json")
_AT_ONCE = 4


class RemoteRun:
    """Files go by their paths inside the run."""

    def __init__(self, url: str, local: Path) -> None:
        self.url, self.local = url.rstrip("/"), local
        self._system, root = filesystem(self.url)
        self._root = root.rstrip("/")

    def sizes(self) -> dict[str, int]:
        with reaching(self.url):
            found = self._system.find(f"{self._root}/", detail=True)
        sizes = {name.removeprefix(f"{self._root}/"): info["size"] for name, info in found.items()}
        # A key can be any text, and must not lead out of the local folder.
        return {name: size for name, size in sizes.items() if {"", ".", ".."}.isdisjoint(name.split("/"))}

    def read(self, name: str) -> bytes | None:
        with reaching(self.url), suppress(FileNotFoundError):
            return bytes(self._system.cat_file(f"{self._root}/{name}"))
        return None

    def write(self, name: str, content: bytes) -> None:
        with reaching(self.url, "written"):
            self._system.pipe_file(self._writable(name), content)

    def get(self, names: Iterable[str]) -> None:
        def get(name: str) -> None:
            target = self.local / name
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(f".distrl-{secrets.token_hex(8)}.partial")
            try:
                self._system.get_file(f"{self._root}/{name}", str(draft))
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

        with reaching(self.url):
            _together(get, names)

    def put(self, names: Iterable[str]) -> None:
        with reaching(self.url, "written"):
            _together(lambda name: self._system.put_file(str(self.local / name), self._writable(name)), names)

    def remove(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            with suppress(FileNotFoundError):
                self._system.rm_file(f"{self._root}/{name}")

        with reaching(self.url, "written"):
            _together(remove, names)

    def _writable(self, name: str) -> str:
        if not self._system.async_impl:  # the object stores have no folders, and would make a misspelt bucket
            self._system.makedirs(os.path.dirname(f"{self._root}/{name}"), exist_ok=True)
        return f"{self._root}/{name}"


def checkpoint_of(name: str) -> str | None:
    """That which a file is in, as its path inside the run."""
    first, step, *rest = [*name.split("/"), "", ""]
    return f"{first}/{step}" if first == "checkpoints" and PUBLISHED.fullmatch(step) and rest[0] else None


def whole_checkpoints(names: Iterable[str]) -> list[str]:
    """Oldest first."""
    found = (folder for name in names if (folder := checkpoint_of(name)) and name == f"{folder}/{STATE}")
    return sorted(found, key=lambda folder: int(folder.rpartition("-")[2]))


def fetch_run(url: str, records: bool = False) -> Path:
    """Brings the local copy up to date: what each checkpoint is, and with `records` all else but weights."""
    run = RemoteRun(split_url(url)[0], local_copy(split_url(url)[0]))
    sizes = run.sizes()
    if "run.json" not in sizes:
        raise InputError(f"{run.url} is not a run's folder: it has no run.json")
    whole = whole_checkpoints(sizes)
    for path in checkpoints_of(run.local).values():
        name = f"checkpoints/{path.name}"
        if (
            name not in whole
            or not (path / STATE).exists()
            or (path / STATE).read_bytes() != run.read(f"{name}/{STATE}")
        ):
            shutil.rmtree(path, ignore_errors=True)
    # The checksums in a role's manifest tell its weights from those of an earlier run at the same place.
    inner = (name for name in sizes if checkpoint_of(name) in whole and name.endswith("/manifest.json"))
    wanted = ["run.json", *(f"{folder}/{name}" for folder in whole for name in MANIFESTS), *inner]
    others = [name for name in sizes if not name.startswith(("checkpoints/", f"{COPIES}/"))]
    run.get(dict.fromkeys(wanted + (others if records else [])))
    run.get(name for name in sizes if name.startswith(f"{COPIES}/") and not name.endswith(".safetensors"))
    return local_copy(url)


def fetch_weights(url: str, checkpoint: Path) -> None:
    """Of a checkpoint in the local copy, with those that the run started from."""
    run = RemoteRun(split_url(url)[0], checkpoint.parent.parent)
    run.get(name for name in run.sizes() if name.startswith((f"checkpoints/{checkpoint.name}/", f"{COPIES}/")))


def _together(work: Callable[[str], object], names: Iterable[str]) -> None:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(pool.map(work, names))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
