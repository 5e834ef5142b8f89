"""A run's folder as a model's source: which of its checkpoints is meant, and where a copy of a remote one lies."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from distrl.compiler.plan.file import PlanFileError, read_plan
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.plan import Plan

PUBLISHED = re.compile(r"step-([0-9]+)")
COPIES = "models"  # in a run's folder, the weights that it took from earlier runs


class NoWeights(ValueError):
    """The folder is a run's, and does not say which weights are meant."""


class Trained(NamedTuple):
    checkpoint: Path
    role: str
    plan: Plan


class Merit(NamedTuple):
    """By `keep_best`, with a sign by which higher is better."""

    ranking: str | None = None  # the same for checkpoints whose scores can be compared
    score: float | None = None  # if this step was evaluated
    untrained: float | None = None  # the score before the first step


def is_remote(place: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+://", place))


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "distrl")
    return Path(os.environ.get("DISTRL_CACHE") or default).expanduser().absolute()


def split_url(url: str) -> tuple[str, str]:
    """That of the run, and the path of any checkpoint in it."""
    found = re.fullmatch(r"(.*?)(?:/(checkpoints/step-[0-9]+(?:/[^/]+)?))?/*", url)
    assert found is not None
    return found[1], found[2] or ""


def local_copy(url: str, purpose: str = "copies") -> Path:
    run, inside = split_url(url)
    name = re.sub(r"[^\w.-]", "_", run.rpartition("/")[2])[:40]
    return cache_folder() / purpose / f"{name}-{hashlib.sha256(run.encode()).hexdigest()[:12]}" / inside


def is_run(folder: Path) -> bool:
    """A run, one of its checkpoints, or a role in that. A run's folder may have become a model's since."""
    is_marked = os.path.isfile(folder / "run.json") or any(map(_is_checkpoint, (folder, folder.parent)))
    return is_marked and not os.path.exists(folder / "config.json")


def checkpoints_of(run: Path) -> dict[int, Path]:
    """By step, oldest first."""
    paths = (run / "checkpoints").glob("step-*")
    return dict(sorted((int(it[1]), path) for path in paths if (it := PUBLISHED.fullmatch(path.name))))


def best_of(checkpoints: Iterable[Path]) -> Path | None:
    """In the ranking of the newest, which comes last."""
    paths = list(checkpoints)
    return best_by_ranking(paths).get(merit_in(paths[-1]).ranking) if paths else None


def best_by_ranking(checkpoints: Iterable[Path]) -> dict[str | None, Path]:
    """Of equal ones, the first."""
    merits = ((merit_in(path), path) for path in checkpoints)
    scored = [(it.score, it.ranking, path) for it, path in merits if it.score is not None][::-1]
    return {ranking: path for _, ranking, path in sorted(scored, key=lambda it: it[0])}


def merit_in(checkpoint: Path) -> Merit:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return Merit(*json.loads((checkpoint / "state.json").read_bytes())["merit"])
    return Merit()


def chosen_checkpoint(folder: Path) -> Path | None:
    """The folder itself if it is one. Of a run, its best, and without `keep_best` its newest."""
    if _is_checkpoint(folder):
        return folder
    whole = [path for path in checkpoints_of(folder).values() if _is_checkpoint(path)]
    return best_of(whole) or next(reversed(whole), None)


def trained_in(folder: Path) -> Trained:
    role = folder.name if _is_checkpoint(folder.parent) else None
    checkpoint = chosen_checkpoint(folder.parent if role else folder)
    if checkpoint is None:
        raise NoWeights(f"{folder} holds no checkpoint yet")
    try:
        plan = with_copies_in(checkpoint.parent.parent, read_plan(checkpoint / "plan.json"))
    except PlanFileError as error:
        raise NoWeights(str(error)) from None
    trained = [name for name, it in plan.model_roles.items() if it.training]
    meant = [name for name in trained if (name == role if role else plan.roles[name].kind == "policy")]
    if len(meant) != 1:
        such = f": name one, as in {checkpoint / trained[0]}" if trained else ""
        raise NoWeights(f"{checkpoint} holds the trained roles {', '.join(trained) or '(none)'}{such}")
    return Trained(checkpoint, meant[0], plan)


def folder_of(source: str) -> Path:
    return local_copy(source) if is_remote(source) else Path(source)


def with_copies_in(run: Path, plan: Plan) -> Plan:
    """A run's folder may have moved since its plan was written."""
    copies = {name: run / COPIES / Path(it.copy).name for name, it in plan.models.items() if it.copy}
    moved = {name: replace(plan.models[name], copy=str(path)) for name, path in copies.items() if path.is_dir()}
    return replace(plan, models=plan.models | moved) if moved else plan


def with_base_models(plan: Plan) -> Plan:
    """For what reads no weights: a model from a run has the config and the tokenizer that the run started from."""

    def base(model: Model) -> Model:
        if not model.from_run or model.copy:
            return model
        _, role, earlier = trained_in(folder_of(str(model.source)))
        first = earlier.as_trained(role)
        if model.tokenizer == model.source:
            model = replace(model, tokenizer=first.tokenizer, tokenizer_revision=first.tokenizer_revision)
            model = replace(model, chat_template=model.chat_template or first.chat_template)
        return replace(model, source=first.source, revision=first.revision, from_run=first.from_run, copy=first.copy)

    return replace(plan, models={name: base(model) for name, model in plan.models.items()})


def _is_checkpoint(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in ("state.json", "plan.json"))
