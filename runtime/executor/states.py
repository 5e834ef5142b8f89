"""The driver's side of checkpointing users' code: the state of workers, rewards and steps."""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distrl.compiler.plan.roles import RewardRole, WorkerRole
from distrl.runtime.checkpoint.manifest import Checkpoint
from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.errors import InputError
from distrl.runtime.executor.backend import Future, Group, result_of
from distrl.runtime.executor.deployment import Deployment
from distrl.runtime.executor.observer import Observer

_KEEPER = "distrl.runtime.roles.keeper:StateKeeper"


@dataclass(frozen=True)
class _Keeper:
    group: Group
    role: WorkerRole | None  # None for a reward, and for the user's steps
    site: CheckpointStore | None  # where its state goes if it may hold rows that stay on a pool
    kind: str = ""  # as `StateKeeper.look` gives it

    def call(self, method: str, *args: Any) -> Future[Any]:
        # Without a role it is one process, which under torchrun is the driver's.
        return self.group.call(method, args, dispatch="broadcast" if self.role else "rank_zero", label="checkpoint")


class States:
    def __init__(self, deployment: Deployment, store: CheckpointStore) -> None:
        self._deployment, self._store = deployment, store
        self._tag = secrets.token_hex(4)  # other runs may keep their state in the same folder of a site
        self.keepers: dict[str, _Keeper] = {}

    def find(self) -> None:
        """Also refuses a state that could not be saved."""
        for owner, role in self._deployment.plan.roles.items():
            if isinstance(role, WorkerRole) or (isinstance(role, RewardRole) and role.function):
                group, site = self._deployment.beside_role(owner, _KEEPER)
                worker = role if isinstance(role, WorkerRole) else None
                keeper = _Keeper(group, worker, CheckpointStore(site) if site else None)
                if kinds := self._answers(keeper, "look" if worker else "look_at_reward"):
                    self.keepers[owner] = replace(keeper, kind=kinds[0])
        cpus = self._deployment.cpu_workers
        for pool in filter(cpus.functions_on, cpus.advantages):
            site = self._deployment.site_of(pool)
            keeper = _Keeper(cpus.beside_functions(pool, _KEEPER), None, CheckpointStore(site) if site else None)
            if self._answers(keeper, "look_at_reward"):
                # No role can have a hyphen in its name.
                self.keepers[f"custom-steps-on-{pool}" if pool else "custom-steps"] = replace(keeper, kind="plain")

    @property
    def matter(self) -> bool:
        return any(keeper.kind != "history" for keeper in self.keepers.values())

    def check_disks(self, file: Path) -> None:
        for owner, keeper in list(self.keepers.items()):
            if keeper.site:
                problems = self._answers(keeper, "try_writing", keeper.site.folder)
                if problems and keeper.kind == "history":
                    del self.keepers[owner]  # most functions never read it
                elif problems:
                    raise InputError(
                        f"the state of `{owner}` may hold rows that stay on a pool, so it is saved there, "
                        f"but {problems[0]}. Give the data a `checkpoint_folder` on that site"
                    )
            elif hosts := self._answers(keeper, "sees", file):
                raise InputError(
                    f"the state of `{owner}` could not be saved: {file.parent} is not on the disk of "
                    f"{', '.join(hosts)}. Give `--out` a folder that every node shares"
                )

    def save(self, checkpoint: Path, step: int, kept: list[str]) -> list[Future[object]]:
        return [
            keeper.call("save", checkpoint / self._stem(owner, step), kept if keeper.site else None)
            for owner, keeper in self.keepers.items()
        ]

    def record(self, step: int) -> dict[str, Any]:
        stems = {owner: str(self._stem(owner, step)) for owner in self.keepers}
        history = [owner for owner, keeper in self.keepers.items() if keeper.kind == "history"]
        return (
            {"tag": self._tag, "folder": str(self._store.folder), "stems": stems, "history": history} if stems else {}
        )

    def load(self, checkpoint: Checkpoint, observer: Observer) -> None:
        saved = checkpoint.states.get("stems", {})
        if checkpoint.states.get("folder") == str(self._store.folder):  # a copy must leave its original's files alone
            self._tag = checkpoint.states["tag"]
        for owner in saved.keys() - self.keepers.keys() - set(checkpoint.states.get("history", ())):
            if owner in self._deployment.plan.roles:
                raise _cannot_restore(checkpoint, owner, "it no longer has `load_state_dict`")
            observer.note(f"the state of `{owner}` is left behind, since nothing in the spec takes it")
        for owner, keeper in self.keepers.items():
            if keeper.kind != "history" and (owner not in saved or owner in checkpoint.states["history"]):
                observer.note(f"the checkpoint lacks the state of `{owner}`, which starts anew")
            if owner not in saved:
                continue
            before = checkpoint.plan.roles.get(owner)
            ranks = before.parallel.world if isinstance(before, WorkerRole) else 1
            way = _way_to_load(before, keeper)
            if way is None:
                raise _cannot_restore(checkpoint, owner, _OTHER_LAYOUT)
            if problems := self._answers(keeper, "load", checkpoint.path / saved[owner], ranks, way):
                raise _cannot_restore(checkpoint, owner, _OTHER_LAYOUT if problems[0] == "unequal" else problems[0])

    def _stem(self, owner: str, step: int) -> Path:
        """Relative to the checkpoint, unless it is on a site."""
        site = self.keepers[owner].site
        return site.path_of(step) / f"{owner}.state-{self._tag}" if site else Path(f"{owner}.state")

    def _answers(self, keeper: _Keeper, method: str, *args: Any) -> list[str]:
        answers = result_of(self._deployment.backend, keeper.call(method, *args))
        return sorted(set(answers if keeper.role else [answers]) - {None})


_OTHER_LAYOUT = (
    "each rank saved its own, and the role's layout has changed. Go back to that layout, or give its class a method "
    "`reshard_state(self, states)` that makes this rank's state from the list of all"
)


def _way_to_load(before: object, keeper: _Keeper) -> str | None:
    if keeper.role is None or not isinstance(before, WorkerRole) or before.parallel == keeper.role.parallel:
        return "own"
    if keeper.kind == "reshards":
        return "reshard"
    # Equal states alone prove nothing: each rank may have counted its own share of the rows.
    modes = {method.dispatch for role in (before, keeper.role) for method in role.methods.values()}
    return "first" if modes == {"rank_zero"} else "equal" if modes == {"broadcast"} else None


def _cannot_restore(checkpoint: Checkpoint, owner: str, reason: str) -> InputError:
    return InputError(f"the state of `{owner}` cannot be restored from {checkpoint.path}: {reason}")
