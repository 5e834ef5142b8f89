"""Runs a shrunken plan on this machine: a step, a checkpoint, new workers that resume from it, and another step."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from distrl.compiler.plan.plan import Plan
from distrl.runtime.data.listing import is_absent
from distrl.runtime.data.tokenizer import Tokenizer, has_tokenizer
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.session import Session
from distrl.runtime.rehearsal.rewards import Coverage, try_rewards
from distrl.runtime.weights.config import settled, source_config


@dataclass(frozen=True, kw_only=True)
class Rehearsed:
    resumed: bool  # not where no role has any state to save
    rewards: list[Coverage]


def rehearse_pipeline(plan: Plan, small: Plan, observer: Observer) -> Rehearsed:
    """Raises what a run would."""
    observer.status("checking the data and the models' files")
    _require_inputs(small)
    _check_sources(plan, observer)
    observer.status("trying the rewards on their data")
    coverage = try_rewards(small, observer)
    observer.status("starting Ray")
    with tempfile.TemporaryDirectory(prefix="distrl-rehearsal-") as scratch, Session(Path(scratch, "logs")) as session:
        first = session.run(
            replace(small, experiment=replace(small.experiment, steps=1)), Path(scratch, "run"), observer
        )
        session.run(small, Path(scratch, "run" if first.saved_step else "again"), observer)
    return Rehearsed(resumed=bool(first.saved_step), rewards=coverage)


def _require_inputs(small: Plan) -> None:
    """A cluster's files are often not on this machine, so each error says how to go on without them."""
    problems = [
        f"data `{name}`: {path} is not on this machine. Give some of its rows with "
        f"`--set {name}{f'.source.{source}' * bool(source)}.path=FILE`"
        for name, data in small.data.items()
        for source, part in data.parts.items()
        for path in part.paths
        if is_absent(path)
    ]
    read = {data.model for data in small.data.values() if data.kind != "random"}
    read |= {role.model for role in small.model_roles.values() if role.kind in ("generator", "reward_model")}
    for name, model in small.models.items():
        try:
            if name in read and has_tokenizer(model):
                Tokenizer(model)
        except RunError as error:
            cause = str(error).splitlines()[0]
            problems.append(
                f"model `{name}`: {cause}\nGive a copy of its tokenizer with `--set {name}.tokenizer=FOLDER`"
            )
    if problems:
        raise InputError("\n".join(problems))


def _check_sources(plan: Plan, observer: Observer) -> None:
    for name in dict.fromkeys(role.model for role in plan.model_roles.values()):
        model = plan.models[name]
        try:
            source_config(model)
        except RunError:
            observer.warn(f"the config.json of {model.source} is out of reach, so `{name}` was not checked against it")
        else:
            settled(model)
            if model.architecture.on_transformers:
                _build_skeletons(plan, name)


def _build_skeletons(plan: Plan, model: str) -> None:
    """At full size and without values, which shows that transformers takes the config.json and LoRA has its places."""
    from distrl.runtime.weights.transformers.skeleton import Skeleton

    for role in plan.model_roles.values():
        if role.model == model:
            Skeleton(plan.models[model], role)
