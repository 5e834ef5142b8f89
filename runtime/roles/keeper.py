"""Saves and loads the state of the user's code that is in the same process."""

import inspect
import tempfile
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import Any

from distrl.runtime.errors import InputError, RunError
from distrl.runtime.files import write_atomically
from distrl.runtime.roles.edge_parts import remove_parts
from distrl.runtime.user_state import from_bytes, to_bytes
from distrl.runtime.workers.worker import Worker

_METHODS = ("state_dict", "load_state_dict")


class StateKeeper(Worker):
    """It returns the problems that quote no state, since an error's text would stay on a site."""

    def __init__(self, group: str) -> None:
        self._name, self._owner = group, self.colocated(group)

    def look_at_reward(self) -> str | None:
        """As `look`, and "history" where there is only the log that TRL's functions may read."""
        state = self._owner.state_dict()
        to_bytes(state, self._name)
        return "plain" if "own" in state else "history" if state else None

    def look(self) -> Any:
        """The kind of state: "plain", "reshards" where it can follow another layout, or None."""

        def kind_of(state: object) -> str:
            to_bytes(state, self._name)
            return "reshards" if hasattr(self._owner, "reshard_state") else "plain"

        missing = [name for name in _METHODS if not hasattr(self._owner, name)]
        if len(missing) == 1:
            raise InputError(f"the state of `{self._name}` could not be checkpointed: its class lacks `{missing[0]}`")
        return None if missing else _then(self._owner.state_dict(), kind_of)

    def sees(self, file: Path) -> str | None:
        return None if file.exists() else self.host

    def try_writing(self, folder: Path) -> str | None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            return f"{self.host} cannot write {folder}: {error.strerror}"
        return None

    def save(self, stem: Path, kept: Collection[str] | None) -> Any:
        """With `kept`, the names of the run's checkpoints, it removes its files of all others."""

        def write(state: object) -> None:
            file = _file(stem, self.rank)
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(file, to_bytes(state, self._name))
            except OSError as error:
                raise RunError(f"cannot write {file} on {self.host}: {error.strerror}") from None
            if kept is not None:
                remove_parts(stem.parents[1], f"{stem.name}.*.zip", kept)

        return _then(self._owner.state_dict(), write)

    def load(self, stem: Path, ranks: int, way: str) -> Any:
        """`way` says what this rank takes: its "own", the "first", the "equal" state of all, or a "reshard" of all."""
        states, contents = [], set()
        for rank in {"own": [self.rank], "first": [0]}.get(way, range(ranks)):
            file = _file(stem, rank)
            try:
                content = file.read_bytes()
                states.append(from_bytes(content, self.device))
            except OSError as error:
                return f"{self.host} cannot read {file}: {error.strerror}"
            except ValueError:
                return f"{file} is damaged. Move the checkpoint away to resume from the one before"
            if way == "equal":
                contents.add(content)
        if len(contents) > 1:
            return "unequal"
        state = self._owner.reshard_state(states) if way == "reshard" else states[0]
        return _then(state, lambda own: _then(self._owner.load_state_dict(own), lambda _: None))


def _file(stem: Path, rank: int) -> Path:
    return stem.with_name(f"{stem.name}.{rank}.zip")


def _then(result: Any, finish: Callable[[Any], Any]) -> Any:
    """A worker's methods may be `async`."""

    async def later(pending: Awaitable[Any]) -> Any:
        finished = finish(await pending)
        return await finished if inspect.isawaitable(finished) else finished

    return later(result) if inspect.isawaitable(result) else finish(result)
