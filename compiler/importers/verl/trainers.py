"""Which of verl's trainers a launch starts: its config, its engine, and how its sampling and training alternate."""

import os
import re
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

from distrl.compiler.importers.verl.data import RowCounter, training_rows
from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.hydra import config_file
from distrl.compiler.importers.verl.settings import ACTOR, CORRECTION, OVERLONG, ROLLOUT, Settings

_PROGRAMS = {
    "verl.trainer.main_ppo": "ppo",
    "verl.trainer.main_ppo_v0": "ppo",
    "verl.trainer.main_ppo_sync": "ppo",
    "recipe.dapo.main_dapo": "dapo",
    "dapo.main_dapo": "dapo",
    "verl.experimental.one_step_off_policy.main_ppo": "one_step_off_ppo",
    "verl.experimental.fully_async_policy.fully_async_main": "fully_async_ppo",
}
_CONFIGS = [f"{kind}{engine}_trainer" for kind in dict.fromkeys(_PROGRAMS.values()) for engine in ("", "_megatron")]
_ENGINES = {"dp": "fsdp", "megatron": "megatron", "veomni": "veomni", "torchtitan": "torchtitan"}
_MODES = ("sync", "colocate_async", "separate_async")
# Hydra takes a relative --config-path from the program's own folder.
_VERLS_FOLDER = re.compile(r"config|(?:.*/)?(?:verl/trainer|verl/experimental/\w+|recipe/dapo)/config")


@dataclass(frozen=True)
class Trainer:
    engine: str
    batch: int  # the prompts between two syncs
    steps: int  # 0 if the epochs end the run
    rounds: int = 1  # the parts of a batch, after each of which verl's learning rate moves on
    lag: int = 0
    stream: bool = False
    sampling_pool: str = ""  # the key above the sizes of the generator's own pool
    unreached: int = 0  # steps of the learning rate's schedule that lie past the last epoch


def read_trainer(settings: Settings, program: str, rows_of: RowCounter) -> Trainer:
    if not (trainer := _trainer(settings, program)).steps:
        return trainer
    by_prompt = _PROGRAMS.get(program) == "fully_async_ppo"
    return _within_epochs(settings, trainer, training_rows(settings, rows_of), by_prompt)


def _within_epochs(settings: Settings, trainer: Trainer, rows: int | None, by_prompt: bool) -> Trainer:
    """verl stops at its steps or its epochs, whichever comes first. `by_prompt`, a batch can span two epochs."""
    epochs = settings.count("trainer.total_epochs", 30, "a limit on experiment.steps, if the rows can be counted")
    steps, batch = trainer.steps, trainer.batch
    if rows is not None and (most := rows * epochs // batch if by_prompt else rows // batch * epochs) < steps:
        steps = most
        if not steps:
            raise RecipeError(f"the training data has {rows} rows, fewer than a batch of {batch}")
        settings.note(f"trainer.total_epochs={epochs} ends the run after {steps} of its {trainer.steps} steps.")
    if rows is None or any(map(settings.value, ("data.filter_overlong_prompts", "algorithm.filter_groups.enable"))):
        needed = ceil(steps * batch / epochs) if by_prompt else ceil(steps / epochs) * batch
        settings.warn(
            f"verl also stops at trainer.total_epochs={epochs}, and the rows that it trains on cannot be counted here. "
            f"With fewer than {needed:,}, it stops before step {steps}: then lower `steps`."
        )
    return replace(trainer, steps=steps, unreached=0 if by_prompt else trainer.steps - steps)


def _trainer(settings: Settings, program: str) -> Trainer:
    if program not in _PROGRAMS:
        settings.unsupported(program, "what this program adds to verl.trainer.main_ppo is not known")
    kind = _PROGRAMS.get(program, "ppo")
    config = _config(settings, f"{kind}_trainer")
    megatron = "megatron" in f"{config} {settings.value(f'{ACTOR}.strategy')}"
    engine = settings.choice("model_engine", "megatron" if megatron else "dp", "the layouts and defaults", _ENGINES)
    if kind == "dapo":
        _dapo(settings)
    elif kind != "ppo":
        settings.presets |= {f"{CORRECTION}.bypass_mode": "true", "rollout.nnodes": "1"}
    if kind == "fully_async_ppo":
        return _fully_async(settings, engine)
    batch = settings.count("data.train_batch_size", 1024, "train.batch")
    steps = settings.count("trainer.total_training_steps", 0, "experiment.steps")
    if kind == "one_step_off_ppo":
        return Trainer(engine, batch, steps, lag=1, sampling_pool="rollout")
    mode = settings.one_of("trainer.v1.trainer_mode", "rollout.sync(lag, stream)", _MODES)
    if mode == "sync":
        return Trainer(engine, batch, steps)
    lag = settings.count(f"trainer.v1.{mode}.num_warmup_batches", 1, "rollout.sync(lag)", least=0)
    _note_order(settings)
    if mode == "colocate_async":
        return Trainer(engine, batch, steps, lag=lag, stream=lag > 0)
    rounds = settings.count(f"trainer.v1.{mode}.parameter_sync_step", 4, "the warm-up's length")
    return Trainer(engine, batch, steps, rounds, lag, lag > 0, ROLLOUT)


def _config(settings: Settings, default: str) -> str:
    """Reads a config of the user's own, and gives the name of verl's that applies."""
    name = settings.text("--config-name", default, "the defaults").removesuffix(".yaml")
    folders = [settings.value(option) for option in ("--config-path", "--config-dir")]
    files = [Path(os.path.expanduser(settings.path(each)), f"{name}.yaml") for each in folders if each]
    file = next((each for each in files if os.path.isfile(each)), None)
    if name in _CONFIGS and _VERLS_FOLDER.fullmatch(os.path.normpath(str(folders[0] or "config"))):
        return name
    if file is None:
        settings.unsupported("--config-name", f"it asks for the settings in {name}.yaml, which is not here")
        return name
    try:
        base, keys = config_file(file, _CONFIGS)
        copies = [each for each in (base, "ppo_trainer") if os.path.isfile(file.with_name(f"{each}.yaml"))]
        if copies and not _VERLS_FOLDER.fullmatch(str(file.parent)):
            raise RecipeError(f"it builds on the {copies[0]}.yaml beside it, which may differ from verl's")
    except RecipeError as error:
        settings.unsupported("--config-name", f"{file} was left out: {error}")
        return name
    settings.add(keys, weak=True)
    return base


def _dapo(settings: Settings) -> None:
    settings.presets |= {"reward_model.reward_manager": "dapo", f"{OVERLONG}.penalty_factor": "0"}
    for key in [key for key in settings.given if key.startswith("reward_model.overlong_buffer.")]:
        settings.rename(key, f"{OVERLONG}.{key.rpartition('.')[2]}")


def _fully_async(settings: Settings, engine: str) -> Trainer:
    """A step of ours is all that verl trains between two syncs."""
    into = "train.batch"
    rounds = settings.count("async_training.trigger_parameter_sync_step", 4, into)
    each = settings.count("async_training.require_batches", 1, into)
    batch = rounds * each * settings.count(f"{ACTOR}.ppo_mini_batch_size", 256, into)
    prompts = settings.count("rollout.total_rollout_steps", 100, "experiment.steps")
    if "rollout.total_rollout_steps" in settings.given and settings.value("rollout.total_rollout_steps") is None:
        prompts = 0
    elif prompts < batch:
        raise RecipeError(f"rollout.total_rollout_steps, {prompts}, is below the {batch} prompts between two syncs")
    for key in ("data.train_batch_size", "data.gen_batch_size", "trainer.total_training_steps", "rollout.n"):
        settings.without_effect(key, "this trainer does not read it")
    staleness = settings.number("async_training.staleness_threshold", 0.1, "rollout.sync(lag)")
    partial = settings.flag("async_training.partial_rollout", True, "rollout.sync(stream)")
    lag = max(ceil(staleness), 0)
    if lag != staleness:
        settings.note(f"verl samples up to {staleness:g} of a batch ahead. A `lag` is whole batches, so it is {lag}.")
    _note_order(settings)
    return Trainer(engine, batch, prompts // batch, rounds, lag, partial and lag > 0, "rollout")


def _note_order(settings: Settings) -> None:
    settings.note("verl trains on the prompts that finish first. distrl keeps their order, and drops none.")
