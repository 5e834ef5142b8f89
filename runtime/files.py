"""Writes a file in one step, and never over one that distrl did not write."""

import os
import re
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from distrl.runtime.errors import InputError, RunError


def refuse_foreign(paths: Iterable[Path], is_ours: Callable[[Path], bool], remedy: str) -> None:
    """Call it before the first write. `is_ours` is asked of regular files alone: distrl makes no links."""
    foreign = [
        str(path)
        for path in paths
        if os.path.lexists(path) and (path.is_symlink() or not path.is_file() or not is_ours(path))
    ]
    if foreign:
        raise InputError(f"nothing was written, since distrl did not write what is in {', '.join(foreign)}. {remedy}")


def begins(path: Path, pattern: bytes) -> bool:
    """Whether it is a regular file that starts so, which is how distrl knows its own."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(200)))


def shown(path: Path) -> Path:
    """As short as the console can name it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def write_atomically(path: Path, content: bytes | str, *, executable: bool = False) -> None:
    """After a kill, a full disk or a power cut, the file is the old one or the new one. It keeps its permissions."""
    # A fixed name for the draft could be that of someone's file.
    draft = path.with_name(f".distrl-{secrets.token_hex(8)}.partial")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666), "wb") as file:
            if path.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode) | (stat.S_IXUSR if executable else 0))
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
    flush(path.parent)


def flush(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {error.filename or place}: {error.strerror or error}") from None


def write_durably(file: Path, content: bytes) -> None:
    file.write_bytes(content)
    flush(file)


def unused(folder: Path, name: str) -> Path:
    """The first path that is free, with 1, 2 and so on for the `{}` in its name."""
    return next(path for number in count(1) if not os.path.lexists(path := folder / name.format(number)))


def new_ray_logs(logs: Path) -> Path:
    """A folder for what one start of Ray prints. Ray would replace any file that has one of its names."""
    path = unused(logs, "ray-{}")
    with writing(path):
        path.mkdir(parents=True)
    return path
