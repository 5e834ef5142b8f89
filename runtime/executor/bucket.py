"""A run whose `--out` is a URL. It works in a local folder, which a thread copies there while training goes on."""

import json
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from distrl.compiler.plan.runs import COPIES, is_remote, local_copy, split_url
from distrl.runtime.checkpoint.manifest import Checkpoint, own_files
from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.executor.folder import FALLBACKS, HISTORY, METRICS, SAMPLES, RunFolder
from distrl.runtime.executor.lease import Lease
from distrl.runtime.files import write_atomically, writing
from distrl.runtime.remote_runs import MANIFESTS, STATE, RemoteRun, checkpoint_of, whole_checkpoints

_OWNER = ".owner"  # holds the id of the lease under which the local folder was last written
_RECORD_SECONDS = 30.0  # between uploads of metrics and samples, or ten times as long as one takes
_RECORDS = ("run.json", "plan.json", METRICS, SAMPLES, FALLBACKS, HISTORY, "origin.json", "trace.json")
_MIRRORED = (*_RECORDS, "history/", "tensorboard/", "wandb/run.json", "logs/prints", "logs/replaced-", f"{COPIES}/")


def run_folder(out: str, warn: Callable[[str], None]) -> RunFolder:
    return BucketFolder(out, warn) if is_remote(out) else RunFolder(Path(out))


class BucketFolder(RunFolder):
    def __init__(self, url: str, warn: Callable[[str], None]) -> None:
        if split_url(url)[1]:
            raise InputError(f"{url} is a checkpoint's place. Give `--out` a run's")
        super().__init__(local_copy(url, "runs"))
        self._remote, self._warn = RemoteRun(url, self.path), warn
        self._sending, self._wake, self._closing = threading.Lock(), threading.Event(), threading.Event()
        self.checkpoints = _Store(self.path, self._sending, self._wake.set)
        self._lease = Lease(self._remote)
        self._sent: dict[str, tuple[int, int]] = {}  # the size and time of each file that is no checkpoint's
        self._stored: set[str] = set()  # the checkpoints that are whole there
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)

    def told(self, message: str) -> str:
        message = message.replace("Give `--out` a folder that", "Set DISTRL_CACHE to a folder that")
        return message if "DISTRL_CACHE" in message or "disk" in message else self._as_url(message)

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            super().__enter__()
            undo.callback(super().__exit__)
            self._refuse_others(self._remote.sizes())
            owner = self.path / _OWNER
            was_ours, was_open = self._lease.take(owner.read_text() if owner.exists() else None, self._warn)
            undo.callback(self._lease.stop)
            with writing(self.path):
                self._take_up(self._remote.sizes(), was_ours, was_open)
                write_atomically(owner, self._lease.id)
            self._thread.start()
            undo.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.set()
        self._wake.set()
        try:
            if not (isinstance(error[1], KeyboardInterrupt) or self._lease.is_lost):
                self._finish(failed=error[1] is not None)
        finally:
            self._lease.stop()
            super().__exit__()

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        self._lease.require()
        super().append(name, records)

    def _finish(self, failed: bool) -> None:
        self._thread.join()
        try:
            self._send()
            self._lease.release()
        except RunError as error:
            message = f"{error}\nThe run is whole in {self.path}, and the same command on this machine sends the rest"
            if not failed:
                raise RunError(message) from None
            self._warn(message)
        else:
            self._clear(keep=("logs",) * failed)

    def _refuse_others(self, sizes: dict[str, int]) -> None:
        taken = [name for name in sizes if name.startswith((*_MIRRORED, "checkpoints/"))]
        header = self._remote.read("run.json") or b""
        if taken and not header.startswith(b'{"format_version"'):
            raise InputError(
                f"nothing was written, since distrl did not write {self._remote.url}/{taken[0]}. "
                "Move that away, or give `--out` another folder"
            )

    def _take_up(self, sizes: dict[str, int], was_ours: bool, was_open: bool) -> None:
        """The local folder is ahead if its run was the last there, and was cut off. Otherwise it is replaced."""
        whole = whole_checkpoints(sizes)
        if was_open:
            self._remote.remove(name for name in sizes if checkpoint_of(name) not in (None, *whole))
        self._stored = set(whole)
        if was_ours:
            copies = (name for name in self._mirrored() if name.startswith(f"{COPIES}/"))
            self._sent = {name: it for name in copies if (it := self._version(name))[0] == sizes.get(name)}
            return
        self._clear(keep=("logs",))
        wanted = [name for name in sizes if name.startswith(_MIRRORED)]
        self._remote.get(wanted + [name for name in sizes if checkpoint_of(name) in whole[-1:]])
        # Of older ones, only what decides when they are removed.
        self._remote.get(f"{folder}/{name}" for folder in whole[:-1] for name in MANIFESTS)
        self._sent = {name: self._version(name) for name in wanted}

    def _keep_sending(self) -> None:
        pause, warned = _RECORD_SECONDS, False
        while not self._closing.is_set():
            self._wake.wait(pause)
            self._wake.clear()
            if self._closing.is_set():
                return
            try:
                pause, warned = max(_RECORD_SECONDS, 10 * self._send()), False
            except (RunError, OSError) as error:
                if not warned and not self._lease.is_lost:
                    self._warn(f"{error}\nThe run goes on in {self.path}, and will try again")
                pause, warned = _RECORD_SECONDS, True

    def _send(self) -> float:
        """Metrics go before their checkpoint, and a checkpoint before those that it replaces are removed.

        It gives the seconds that all but the checkpoints took.
        """
        with self._sending:
            self._lease.confirm()
            began, published = time.monotonic(), self.checkpoints.published()
            changed = {name: it for name in self._mirrored() if (it := self._version(name)) != self._sent.get(name)}
            self._remote.put(name for name in changed if name == "run.json")
            self._remote.put(name for name in changed if name != "run.json")
            self._sent, seconds = self._sent | changed, time.monotonic() - began
            local = {f"checkpoints/{path.name}": path for path in published}
            for folder, path in local.items():
                if folder not in self._stored:
                    self._remote.put(f"{folder}/{name}" for name in ("plan.json", *own_files(path)))
                    self._lease.confirm()
                    self._remote.put([f"{folder}/{STATE}"])
                    self._stored.add(folder)
            for folder in sorted(self._stored - local.keys()):
                self._remove(folder)
            for path in published[:-1]:
                for name in own_files(path):
                    (path / name).unlink(missing_ok=True)
            return seconds

    def _remove(self, folder: str) -> None:
        """Only the files that the checkpoint lists."""
        with suppress(ValueError, KeyError):
            files = json.loads(self._remote.read(f"{folder}/{STATE}") or b"")["files"]
            self._remote.remove([f"{folder}/{STATE}"])
            self._remote.remove(f"{folder}/{name}" for name in ("plan.json", *files))
        self._stored.remove(folder)

    def _mirrored(self) -> list[str]:
        found = (
            path for start in _MIRRORED for path in self.path.glob(f"{start}{'**/*' if start[-1] == '/' else '*'}")
        )
        names = (path.relative_to(self.path).as_posix() for path in found if path.is_file())
        return [name for name in names if "/." not in name]

    def _version(self, name: str) -> tuple[int, int]:
        status = (self.path / name).stat()
        return status.st_size, status.st_mtime_ns

    def _clear(self, keep: tuple[str, ...]) -> None:
        (self.path / _OWNER).unlink(missing_ok=True)  # first, so that half a folder is never taken for the run
        for path in sorted(self.path.iterdir(), key=lambda path: path.name == "run.json"):
            if path.name not in (self.lock_file.name, *keep):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _as_url(self, message: str) -> str:
        lines = message.split("\n")
        return "\n".join(it if "is whole in" in it else it.replace(str(self.path), self._remote.url) for it in lines)


class _Store(CheckpointStore):
    def __init__(self, run_folder: Path, sending: threading.Lock, on_published: Callable[[], None]) -> None:
        super().__init__(run_folder)
        self._sending, self._on_published = sending, on_published

    def publish(self, checkpoint: Checkpoint) -> Path:
        with self._sending:  # it may remove the one that is being sent
            path = super().publish(checkpoint)
        self._on_published()
        return path
