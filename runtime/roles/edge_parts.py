"""Where the two parts of a split role's checkpoint are. The sides need not share a disk with anyone.

A part has one path on whichever disk holds it. The driver's checkpoint names the parts, and is published last.
"""

import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from distrl.compiler.plan.formats import Format, NewerFormatError
from distrl.runtime.errors import InputError
from distrl.runtime.files import flush

_FORMAT = Format(2)
SIDES = ("cloud", "edge")


@dataclass(frozen=True, kw_only=True)
class SplitManifest:
    role: str
    run: str  # lasts through resumes, so that another run in the same folder neither takes nor removes these parts
    first_layers: int
    last_layers: int
    step: int = 0
    folder: str | None = None  # the run's folder of checkpoints
    site: str | None = None  # the edge's, if that is another

    def part(self, side: str) -> str:
        return f"{self.role}.{side}-{self.run}"

    def path(self, side: str, checkpoint: Path) -> Path:
        """Of a side's part of a published checkpoint."""
        on_site = side == "edge" and self.site
        return (Path(str(self.site), f"step-{self.step:06d}") if on_site else checkpoint) / self.part(side)

    def to_json(self) -> bytes:
        return json.dumps({"format_version": _FORMAT.version, **asdict(self)}).encode()


def split_file(checkpoint: Path, role: str) -> Path:
    return checkpoint / f"{role}.split.json"


def read_split(checkpoint: Path, role: str) -> SplitManifest | None:
    """None if the role was saved whole."""
    if (checkpoint / role).is_dir():
        return None
    file = split_file(checkpoint, role)
    try:
        fields = json.loads(file.read_bytes())
        _FORMAT.upgrade(fields, file)
        del fields["format_version"]
        return SplitManifest(**fields)
    except NewerFormatError as error:
        raise InputError(str(error)) from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the checkpoint {checkpoint} is damaged: {file.name} cannot be read: {error}") from None


def put_in_place(draft: Path, part: Path, kept: Collection[str]) -> None:
    """In a folder that the driver does not keep."""
    part.parent.mkdir(exist_ok=True)
    shutil.rmtree(part, ignore_errors=True)  # of a save that was never published
    draft.rename(part)
    for folder in (part.parent, part.parents[1]):
        flush(folder)
    remove_parts(part.parents[1], part.name, kept)


def remove_parts(folder: Path, pattern: str, kept: Collection[str]) -> None:
    """Removes this run's parts of the checkpoints that the driver has removed. Other ranks may be at it too."""
    with suppress(OSError):  # what stays is removed the next time
        for old in list(folder.glob(f"step-*/{pattern}")):
            if old.parent.name not in kept:
                if old.is_dir():
                    shutil.rmtree(old)
                else:
                    old.unlink(missing_ok=True)
                if not any(old.parent.iterdir()):
                    old.parent.rmdir()
