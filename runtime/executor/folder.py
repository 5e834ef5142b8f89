"""A run's folder: its lock, its plan, and the files that grow by a line at a time. It may hold other files too."""

import errno
import fcntl
import json
import math
import os
import socket
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from distrl.compiler.plan.file import PlanFileError, plan_to_json, read_plan
from distrl.compiler.plan.formats import Format, NewerFormatError
from distrl.compiler.plan.plan import Plan
from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.files import begins, refuse_foreign, unused, write_atomically, writing

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
FALLBACKS = "fallbacks.jsonl"
HISTORY = "history.jsonl"
_FORMAT = Format(1)
_REMEDY = "Move that away, or give `--out` another folder"
_LEAST_ROOM = 2**20
# How the files begin that we write.
_LOCK = rb"\Z|process \d+ on "
_PLAN = rb'(\xef\xbb\xbf)?\{\s*"format_version": ?\d+,\s*"experiment"'
_HISTORY = rb'\{"start": \d+, "time": "[^"]+", "after_step"'
_TRACE = rb'\[?(\n\]\n)?\Z|\[\n\{"ph": "M", "name": "process_name", "pid": 1, "args"'


class RunFolder:
    """One run at a time holds it. The lock goes with its process, however that ends."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.checkpoints = CheckpointStore(self.path)
        self.lock_file = self.path / ".lock"
        self.logs = self.path / "logs"

    def told(self, message: str) -> str:
        """With its places as the user knows them."""
        return message

    def __enter__(self) -> Self:
        with writing(self.path), ExitStack() as undo:
            self._refuse_foreign()
            self.logs.mkdir(parents=True, exist_ok=True)
            self._lock = undo.enter_context(self.lock_file.open("a+b", buffering=0))
            try:
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise InputError(f"{self.path} is on a disk that cannot lock files: {error.strerror}") from None
                self._lock.seek(0)
                holder = self._lock.read().decode(errors="replace")
                raise InputError(f"another run is writing into {self.path} ({holder})") from None
            self.checkpoints.clear_partial()  # first, since it may be what fills the disk
            self.require_room()
            self._lock.truncate(0)
            self._lock.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
            undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def require_room(self) -> None:
        """Ray keeps its logs here, and its processes die without a word when they cannot write them."""
        try:
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as probe:
                # It tells of quotas and of inodes too, which the free bytes do not.
                content = os.urandom(_LEAST_ROOM)
                while content:
                    content = content[probe.write(content) :]
                os.fsync(probe.fileno())
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(
                    f"the disk of {self.path} is full: {error.strerror}. Make room, and the same command resumes"
                ) from None

    def trace_file(self) -> Path:
        refuse_foreign([self.path / "trace.json"], lambda path: begins(path, _TRACE), _REMEDY)
        return self.path / "trace.json"

    def last_plan(self) -> Plan | None:
        """That of the run which was here last."""
        with suppress(PlanFileError):  # `begin` writes it anew
            return read_plan(self.path / "plan.json") if self._is_a_runs else None
        return None

    def check_owner(self, plan: Plan) -> None:
        owner = (self.last_plan() or plan).experiment.name
        if owner != plan.experiment.name and (self.path / METRICS).exists():
            raise InputError(f"{self.path} holds a run of the experiment `{owner}`. Give `--out` another folder")
        log = plan.experiment.log
        if not self._is_a_runs:
            # TensorBoard would hide the curves that are there, and W&B replace its links and notes.
            tracked = [name for name, wanted in (("tensorboard", log.tensorboard), ("wandb", log.wandb)) if wanted]
            refuse_foreign([self.path / it for it in tracked if any(self.path.glob(f"{it}/*"))], _never, _REMEDY)

    def begin(self, plan: Plan, after_step: int) -> Path | None:
        """Prepares for the steps that follow. Lines of later steps move to a file in logs/, whose path it gives."""
        with writing(self.path):
            write_atomically(self.path / "run.json", json.dumps({"format_version": _FORMAT.version}))
            write_atomically(self.path / "plan.json", plan_to_json(plan))
            after_step = after_step or -1  # a new start evaluates step 0 again
            self._cut(SAMPLES, after_step)
            self._cut(FALLBACKS, after_step)
            return self._cut(METRICS, after_step)

    def copy_lines(self, run: Path, step: int) -> None:
        """Another run's, up to a step. It may be writing later ones."""
        for name in (METRICS, SAMPLES, FALLBACKS):
            if (run / name).is_file():
                lines = (run / name).read_bytes().splitlines()
                write_atomically(self.path / name, b"".join(line + b"\n" for line in lines if _step_of(line) <= step))

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        # JSON has no NaN. Text that is not valid Unicode is kept as escapes.
        lines = [json.dumps({key: _finite(it) for key, it in each.items()}, ensure_ascii=False) for each in records]
        if lines:
            with (
                writing(self.path / name),
                (self.path / name).open("a", encoding="utf-8", errors="backslashreplace") as file,
            ):
                file.write("".join(f"{line}\n" for line in lines))
                file.flush()
                os.fsync(file.fileno())

    @property
    def _is_a_runs(self) -> bool:
        try:
            header = json.loads((self.path / "run.json").read_bytes())
            _FORMAT.version_of(header, self.path)
        except NewerFormatError as error:
            raise InputError(str(error)) from None
        except (OSError, ValueError, RecursionError):
            return False
        return bool(header.keys() == {"format_version"})

    def _refuse_foreign(self) -> None:
        def is_ours(path: Path) -> bool:
            return begins(path, beginnings[path.name]) if path.name in beginnings else is_a_runs

        is_a_runs, beginnings = self._is_a_runs, {"plan.json": _PLAN, ".lock": _LOCK, HISTORY: _HISTORY}
        names = ("run.json", "plan.json", METRICS, SAMPLES, FALLBACKS, HISTORY, ".lock")
        refuse_foreign([self.path / name for name in names], is_ours, _REMEDY)

    def _cut(self, name: str, step: int) -> Path | None:
        file = self.path / name
        content = file.read_bytes() if file.exists() else b""
        kept, moved = bytearray(), bytearray()
        for line in content.splitlines():
            (moved if _step_of(line) > step else kept).extend(line + b"\n")
        aside = unused(self.logs, f"replaced-{{}}-{name}") if moved else None
        if aside:
            write_atomically(aside, bytes(moved))
        if kept != content:
            write_atomically(file, bytes(kept))
        return aside


def _never(_: Path) -> bool:
    return False


def _step_of(line: bytes) -> float:
    """A damaged line belongs to no finished step. A whole one without a step is someone's note."""
    try:
        record = json.loads(line) if line.strip() else None
    except (ValueError, RecursionError):
        return math.inf
    step = record.get("step") if isinstance(record, dict) else None
    return step if isinstance(step, int | float) else -1


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
