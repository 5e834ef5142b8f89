"""The driver's side of a role with an edge: two groups, the link between them, and their parts of a checkpoint."""

import secrets
from dataclasses import replace
from pathlib import Path

from distrl.compiler.plan.roles import Edge
from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.errors import InputError
from distrl.runtime.executor.backend import Backend, Future, Group, result_of
from distrl.runtime.files import write_durably, writing
from distrl.runtime.roles.edge_parts import SIDES, SplitManifest, read_split, split_file


class SplitRole:
    def __init__(self, backend: Backend, name: str, edge: Edge, cloud: Group, ends: Group) -> None:
        self.sides = dict(zip(SIDES, (cloud, ends), strict=True))
        run = secrets.token_hex(4)
        self._split = SplitManifest(role=name, run=run, first_layers=edge.first_layers, last_layers=edge.last_layers)
        self._backend = backend

    def connect(self) -> None:
        """The edge dials, so the link needs no further open port there."""
        cloud, key = self.sides["cloud"], secrets.token_bytes(16)
        listening = result_of(self._backend, cloud.call("listen", (key,), dispatch="broadcast"))
        listeners = {end: address for own in listening for end, address in own.items()}
        dialling = self.sides["edge"].call("connect", (listeners, key), dispatch="broadcast")
        self._backend.wait([cloud.call("accept", dispatch="broadcast"), dialling])

    def place(self, run_folder: Path, site: Path | None, insist: bool, check: bool) -> None:
        """The edge's part shows which tokens the rows hold, so it goes to `site` if the cloud could read it."""
        self._split = replace(self._split, folder=str(CheckpointStore(run_folder).folder))
        remedy = "Give `--out` a folder that the nodes of each side share"
        if check:
            self._check_disk("cloud", run_folder, remedy)
        private = check and not (site and insist) and not self._check_disk("edge", run_folder, remedy)
        if site and not private:
            self._split = replace(self._split, site=str(CheckpointStore(site).folder))
            if check:
                self._check_disk("edge", site, "Give the data a `checkpoint_folder` that only the edge's nodes share")

    def save(self, checkpoint: Path, step: int, kept: list[str]) -> list[Future[object]]:
        split = replace(self._split, step=step)
        with writing(checkpoint):
            write_durably(split_file(checkpoint, split.role), split.to_json())
        futures = []
        for side, group in self.sides.items():
            part = split.path(side, CheckpointStore(checkpoint.parents[1]).path_of(step))
            arguments = (part.parent.with_name(checkpoint.name), part, kept)
            futures.append(group.call("save_part", arguments, dispatch="broadcast", label="checkpoint"))
        return futures

    def load(self, checkpoint: Path) -> list[Future[object]]:
        """Each side needs its own part alone, unless layers have changed sides."""
        saved, split = read_split(checkpoint, self._split.role), self._split
        folders = dict.fromkeys(SIDES, folders_of(checkpoint, split.role))
        if saved and saved.folder in (None, split.folder):  # a copy must leave its original's parts alone
            self._split = replace(split, run=saved.run)
        if saved and (saved.first_layers, saved.last_layers) == (split.first_layers, split.last_layers):
            folders = {side: [saved.path(side, checkpoint)] for side in SIDES}
        return [group.call("load_parts", (folders[side],), dispatch="broadcast") for side, group in self.sides.items()]

    def _check_disk(self, side: str, folder: Path, remedy: str) -> bool:
        """Whether the other side sees what this one writes there."""
        mark, (other,) = folder / f".probe-{secrets.token_hex(16)}", set(SIDES) - {side}
        problem, *_ = self._on_side(side, "leave_mark", mark)
        seen = None in self._on_side(other, "sees", mark)
        self._on_side(side, "remove_mark", mark)
        if problem:
            raise InputError(f"`{self._split.role}` could not save a checkpoint: {problem}. {remedy}")
        return seen

    def _on_side(self, side: str, method: str, mark: Path) -> list[str | None]:
        return list(result_of(self._backend, self.sides[side].call(method, (mark,), dispatch="broadcast")))


def folders_of(checkpoint: Path, role: str) -> list[Path]:
    """Those that together hold a trained role."""
    split = read_split(checkpoint, role)
    return [split.path(side, checkpoint) for side in SIDES] if split else [checkpoint / role]
