"""Finds the files that a `path` means."""

import glob
import os
import re
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from distrl.compiler.plan.experiment import SITE_FOLDER, Data
from distrl.compiler.plan.roles import is_url
from distrl.compiler.plan.runs import is_remote
from distrl.runtime.data.files import require_readable
from distrl.runtime.data.splits import CARD, files_of_split
from distrl.runtime.errors import InputError
from distrl.runtime.remote import filesystem, reaching

# By any of these, a file system says that a file has changed.
_VERSIONS = ("ETag", "etag", "blob_id", "md5Hash", "generation", "Last-Modified", "last_modified", "mtime", "created")
_NO_DATA = re.compile(
    rf"(^|/)(\.|_[^/.]*(/|$)|~\$|{SITE_FOLDER}/)|:Zone\.Identifier$"  # hidden, or Spark's, an editor's or Windows' own
    r"|(^|/)(thumbs\.db|desktop\.ini|(readme|license|notice)(\.txt)?|(dataset_(infos?|dict)|state|config)\.json)$"
    r"|\.(md|py|ipynb|sh|ya?ml|png|jpe?g|svg|pdf|log|crc|md5|sha256|bak)$",
    re.IGNORECASE,
)


class Absent(InputError):
    """Nothing is at a local path."""


@dataclass(frozen=True)
class DataFile:
    path: str  # or its URL
    size: int
    version: str  # it changes whenever the content does


def files_of(data: Data) -> list[DataFile]:
    """Of data that is no mixture: in the order of its paths, and within each by name."""
    return [file for path in data.paths for file in _files_at(path, data)]


def is_absent(path: str) -> bool:
    return (
        not is_remote(path)
        and not os.path.lexists(path)
        and next(glob.iglob(_in_any_case(path), recursive=True), None) is None
    )


def _files_at(place: str, data: Data) -> Iterator[DataFile]:
    system, path = filesystem(place)
    with reaching(place):
        is_pattern = glob.has_magic(path) and not is_url(place) and not os.path.lexists(place)
        if is_pattern:
            found = _matching(system, _in_any_case(path), _fixed_part(path))
        elif not is_remote(place) and not os.path.lexists(place):
            found = {}
        elif (info := system.info(path))["type"] != "directory":
            found = {path: _local_info(path) if _is_local(system) else info}
        else:
            yield from _in_folder(system, place, path.rstrip("/"), data)
            return
    if not found:
        what = "matches no file" if is_pattern else "cannot be read: No such file or directory"
        hint = ". Folders are separated by `/`, and not by a backslash" if re.search(r"[\\\t\n\r]", place) else ""
        raise (InputError if is_remote(place) else Absent)(f"{place} {what}{hint}")
    if data.split or data.subset:
        raise InputError(f"{place} names files, and `{'split' if data.split else 'subset'}` chooses among a folder's")
    fixed = _fixed_part(path) if is_pattern else path
    _refuse_copies(place, found)
    for name, info in sorted(found.items()):
        yield _file(place[: len(place) - len(path) + len(fixed)] + name[len(fixed) :], info)


def _in_folder(system: Any, place: str, folder: str, data: Data) -> Iterator[DataFile]:
    by_name = {name.removeprefix(f"{folder}/"): info for name, info in _matching(system, None, folder).items()}
    card = system.cat_file(f"{folder}/{CARD}") if system.isfile(f"{folder}/{CARD}") else b""
    if not by_name:
        raise InputError(f"the folder {place} holds no data file")
    names = files_of_split(place, sorted(by_name), card, data.split, data.subset)
    _refuse_copies(place, names)
    for name in names:
        yield _file(f"{place.rstrip('/')}/{name}", by_name[name])


def _file(path: str, info: dict[str, Any]) -> DataFile:
    require_readable(path)  # to pass over a file would silently lose its rows
    version = [f"{key}={info[key]}" for key in _VERSIONS if info.get(key)] or [secrets.token_hex(8)]
    return DataFile(path, info.get("size") or 0, " ".join(version))


def _matching(system: Any, pattern: str | None, folder: str) -> dict[str, Any]:
    """The data files in the folder that match, or all of them."""

    def is_data(name: str) -> bool:
        return not _NO_DATA.search(name[len(folder) :])

    if not _is_local(system):
        found = system.glob(pattern, detail=True) if pattern else system.find(folder, detail=True)
        return {name: info for name, info in found.items() if info["type"] != "directory" and is_data(name)}
    # fsspec follows no link to a folder, and gives a link's own time in place of its file's.
    names = filter(is_data, glob.iglob(pattern or f"{glob.escape(folder)}/**", recursive=True))
    once = {(os.path.realpath(os.path.dirname(it)), os.path.basename(it)): it for it in sorted(names, key=len)[::-1]}
    return {name: _local_info(name) for name in once.values() if not os.path.isdir(name)}


def _is_local(system: Any) -> bool:
    return "local" in system.protocol


def _local_info(path: str) -> dict[str, Any]:
    status = os.stat(path)
    return {"size": status.st_size, "mtime": status.st_mtime_ns, "created": status.st_ctime_ns}


def _refuse_copies(place: str, names: Collection[str]) -> None:
    known = set(names)
    if packed := next((it for it in names if it.rpartition(".")[0] in known), None):
        raise InputError(f"{place} has both {packed} and that file unpacked, so its rows would be read twice")


def _fixed_part(pattern: str) -> str:
    return re.split(r"[*?[]", pattern)[0].rpartition("/")[0]


def _in_any_case(pattern: str) -> str:
    """`*.jsonl` also finds `PART2.JSONL`, as it does on the system that gave it that name."""
    name = PurePosixPath(pattern).name
    either = re.sub(r"\[.+?\]|([A-Za-z])", lambda it: f"[{it[1].lower()}{it[1].upper()}]" if it[1] else it[0], name)
    return pattern[: pattern.rindex(name)] + either
