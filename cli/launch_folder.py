"""The folder of `distrl compile --out`. A record of digests tells distrl's files from the user's."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from distrl.compiler.plan.file import PlanFileError, read_plan
from distrl.runtime.files import refuse_foreign, write_atomically

_RECORD = ".distrl-files.json"
_OTHER_FORMS = {".sh": (".txt",), ".yaml": (".txt",), ".txt": (".sh", ".yaml")}
# How the files of a folder without a record begin.
_OPENINGS = re.compile(
    rb"""\#!/usr/bin/env\ bash\n(\#SBATCH.*\n)*\#\ (
            Runs\ plan\.json\ without\ Ray | The\ role's\ model,\ layout | (.*\n\#\ )*Submit\ it\ from\ this\ folder )
    | \#\ Needs\ KubeRay\ 1\.5\.1\ or\ later\.\ Before
    | flowchart\ LR\n\ {4}(data0\[\(|role\d+\(\[|subgraph\ set0\[)
    | \{\n\ \ "role":\ ".*",\n\ \ "notes":
    | There\ is\ no\ \S+\.(sh|yaml|json):\ .*\.\n\Z""",
    re.VERBOSE,
)


def write_launch_folder(folder: Path, files: Mapping[str, str]) -> None:
    """Raises InputError, with nothing written, if a file there is not distrl's or has been edited."""
    recorded = _read_record(folder / _RECORD)
    has_plan = _is_plan(folder / "plan.json")

    def is_ours(path: Path) -> bool:
        name, content = path.relative_to(folder).as_posix(), path.read_bytes()
        if name == _RECORD:
            return recorded is not None
        if name in files and content == files[name].encode():
            return True
        if name == "plan.json":  # a run in the same folder writes it too
            return has_plan
        if recorded and name in recorded:
            return _digest(content) in recorded[name]
        return has_plan and bool(_OPENINGS.match(content))

    remedy = "Move what is yours away, an edited launch file too, or give `--out` another folder"
    refuse_foreign((folder / name for name in (*files, _RECORD)), is_ours, remedy)
    # A launch is a script, or else a text that says why there is none. An earlier plan may have left the other.
    others = (Path(name).with_suffix(other) for name in files for other in _OTHER_FORMS.get(Path(name).suffix, ()))
    present = (folder / it for it in others if it.as_posix() not in files and (folder / it).is_file())
    stale = [path for path in present if not path.is_symlink() and is_ours(path)]

    folder.mkdir(parents=True, exist_ok=True)
    record = dict(recorded or {})
    for name, text in files.items():
        # With the earlier digest too, since a full disk may leave the earlier file.
        earlier = [_digest((folder / name).read_bytes())] if (folder / name).exists() else []
        record[name] = sorted({*earlier, _digest(text.encode())})
    write_atomically(folder / _RECORD, json.dumps({"format_version": 1, "sha256": record}, indent=2) + "\n")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, text, executable=name.endswith(".sh"))
    for path in stale:
        path.unlink()


def _read_record(path: Path) -> dict[str, list[str]] | None:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return {name: list(digests) for name, digests in json.loads(path.read_bytes())["sha256"].items()}
    return None


def _is_plan(path: Path) -> bool:
    with suppress(PlanFileError):
        return path.is_file() and bool(read_plan(path))
    return False


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()
