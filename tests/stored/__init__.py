"""Plans, run folders and a sweep that earlier releases wrote. make.py says what an archive holds."""

import json
import tarfile
import zlib
from pathlib import Path

from tests.stored.make import HOME


def unpack(folder, version=1):
    """As if that release had written them in `folder`."""
    with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    for plan in folder.rglob("plan.json"):
        plan.write_text(plan.read_text().replace(str(HOME), str(folder)))
        if (file := plan.with_name("state.json")).exists():
            state = json.loads(file.read_text())
            del state["checksum"]
            checksum = zlib.crc32(json.dumps(state, sort_keys=True).encode() + plan.read_bytes())
            file.write_text(json.dumps(state | {"checksum": checksum}))
    return folder
