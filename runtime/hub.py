"""The files of a model or tokenizer: in a folder, or in one commit of a repository on the Hugging Face hub."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.plan import Plan
from distrl.runtime.errors import InputError, RunError

# A model or a tokenizer has at least one of these.
_MARKS = ("config.json", "tokenizer_config.json", "tokenizer.json")


class HubUnavailable(RunError):
    """The hub did not say whether a file exists, or did not deliver it. A later attempt may succeed."""


@dataclass(frozen=True)
class Repository:
    name: str  # a hub id or an absolute folder
    revision: str | None = None  # a commit; without one, the main branch as the cache last saw it

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    def find(self, file: str) -> Path | None:
        """The file, downloaded if need be. None only if the repository is known not to have it.

        Many processes may ask at once: the cache takes a lock, and renames a download into place when it is whole.
        """
        if path := self.at_hand(file):
            return path
        return None if self.is_folder or self._known_to_lack(file) else self._download(file)

    def at_hand(self, file: str) -> Path | None:
        """The file, if it is on this machine already."""
        path = Path(self.name, file) if self.is_folder else self._cached(file)
        return Path(path) if isinstance(path, str | Path) and Path(path).is_file() else None

    def read_json(self, file: str) -> dict[str, Any] | None:
        path = self.find(file)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise InputError(f"{path} does not hold a JSON object")
        return content

    def _cached(self, file: str) -> object:
        """A path, a mark that the hub has no such file, or None."""
        # Slow to import, and folders do without it.
        from huggingface_hub import try_to_load_from_cache

        try:
            return try_to_load_from_cache(self.name, file, revision=self.revision)
        except ValueError as error:
            raise InputError(self._cannot_get(file, error)) from error

    def _known_to_lack(self, file: str) -> bool:
        """The cache remembers the files that were asked for in vain, and the listing of a whole download."""
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        with suppress(CachedRepoTreeNotFoundError):
            return all(each.path != file for each in get_cached_repo_tree(self.name, revision=self.revision))
        return not isinstance(self._cached(file), str | None)

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import errors

        try:
            return self._fetch(file)
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
            raise InputError(self._cannot_get(file, error)) from error
        except errors.LocalEntryNotFoundError as error:
            raise HubUnavailable(
                f"{self._cannot_get(file, error.__cause__ or error)}\nThe cache does not have it. To run offline, "
                f"first run `hf download {self.name}{f' --revision {self.revision}' if self.revision else ''}`"
            ) from error
        except Exception as error:  # each of the hub's transports has errors of its own
            raise HubUnavailable(self._cannot_get(file, error)) from error

    def _fetch(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, snapshot_download

        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            if not isinstance(cause := error.__cause__, errors.HfHubHTTPError) or cause.response.status_code != 404:
                raise
            # A mirror's bare 404 does not say what is missing. The listing does, and the cache then keeps it.
            # It is asked for the commit of the files at hand, since a mirror may name a newer one than it serves.
            snapshot_download(self.name, revision=self.revision or _cached_commit(self), allow_patterns=[file])
            if not self._known_to_lack(file):
                raise
            return None

    def _cannot_get(self, file: str, error: BaseException) -> str:
        at = f" at commit {self.revision}" if self.revision else ""
        return f"cannot get {file} of {self.name}{at} from the Hugging Face hub: {error}"


def source_of(model: Model) -> Repository | None:
    assert model.copy or not model.from_run
    return Repository(model.copy or model.source, model.revision) if model.source else None


def tokenizer_of(model: Model) -> Repository | None:
    if model.tokenizer in (None, model.source):
        return source_of(model)
    return Repository(str(model.tokenizer), model.tokenizer_revision)


def pin(plan: Plan, earlier: Plan | None = None) -> Plan:
    """Gives each hub model and tokenizer a commit, so that every node and every resume reads the same files.

    `earlier` is the plan that the run was started with: its commits are kept, and the hub is not asked about them.
    """
    commits: dict[str, str | None] = {}
    for each in _repositories(plan):
        commits[each.name] = commits.get(each.name) or each.revision
    for each in _repositories(earlier) if earlier else ():
        if each.name in commits:
            # A plan without commits ran on what the cache held.
            commits[each.name] = each.revision or commits[each.name] or _cached_commit(each)
    commits = {name: commit or _latest_commit(Repository(name)) for name, commit in commits.items()}
    models = {
        name: replace(it, revision=commits.get(it.source or ""), tokenizer_revision=commits.get(it.tokenizer or ""))
        for name, it in plan.models.items()
    }
    return replace(plan, models=models)


def _repositories(plan: Plan) -> list[Repository]:
    """Those on the hub that a role or a data set reads."""
    used = {role.model for role in plan.model_roles.values()} | {data.model for data in plan.data.values()}
    found = [of(model) for name, model in plan.models.items() if name in used for of in (source_of, tokenizer_of)]
    return [each for each in found if each and not each.is_folder]


def _cached_commit(repository: Repository) -> str | None:
    return next((path.parent.name for file in _MARKS if (path := repository.at_hand(file))), None)


def _latest_commit(repository: Repository) -> str:
    """The hub's main branch, or the cache's when the hub does not answer. A snapshot's folder has its commit's name."""
    for file in sorted(_MARKS, key=lambda file: repository.at_hand(file) is None):
        if path := repository._download(file):
            return path.parent.name
    raise InputError(f"{repository.name} is neither a model nor a tokenizer: it has none of {', '.join(_MARKS)}")
