"""A launch's Hydra overrides, and what became of each."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.hydra import overrides, parsed
from distrl.compiler.importers.verl.marks import UNSET, cause_of_doubt, known_part
from distrl.compiler.importers.verl.secrets import Secrets
from distrl.dsl.values import Quoted

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
ROLLOUT, REF = "actor_rollout_ref.rollout", "actor_rollout_ref.ref"
CORRECTION = "algorithm.rollout_correction"
OVERLONG = "reward_model.reward_kwargs.overlong_buffer_cfg"

Fate = Literal["translated", "without effect", "unsupported"]
T = TypeVar("T")

_INTERPOLATION = re.compile(r"\$\{([^}]*)}")
_URL = re.compile(r"[a-z][a-z\d]*://")
# verl has moved its keys for rewards, and takes both names. The first beginning that matches counts.
_EARLIER_NAMES = {
    "reward.custom_reward_function.": "custom_reward_function.",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward.reward_model.model_path": "reward_model.model.path",
    "reward.reward_model.": "reward_model.",
    "reward.": "reward_model.",
    "sandbox_fusion.": "reward_model.sandbox_fusion.",
}


@dataclass(frozen=True)
class Finding:
    key: str
    value: str
    fate: Fate
    reason: str  # for a translated key, where it went
    changes_maths: bool = False


class Settings:
    """Reading a key marks it as translated. Each reader takes verl's default, and the place that the value goes to."""

    def __init__(self, arguments: Iterable[str], variables: Mapping[str, list[str]], functions: str) -> None:
        """`variables` are the shell's at the launch, and `functions` is where verl_functions.py is."""
        self.secrets = Secrets(variables)
        self.notes: list[str] = []
        self.warnings: list[str] = []  # where the run may differ from verl's, and only the user can tell
        self.asked: set[str] = set()
        self.findings: dict[str, Finding] = {}
        self.given: dict[str, str] = {}
        self.presets: dict[str, str] = {}  # where a trainer's config differs from ppo_trainer
        self._variables, self._functions = variables, functions
        self._spellings: dict[str, str] = {}
        self.add(overrides(arguments, self.notes))

    def add(self, keys: Mapping[str, str], weak: bool = False) -> None:
        """`weak` keys give way to those that are there."""
        for spelling, text in keys.items():
            if not ((key := _earlier(spelling)) in self.given and weak):
                self.given[key], self._spellings[key] = text, spelling

    def rename(self, key: str, name: str) -> None:
        self.given[name], self._spellings[name] = self.given.pop(key), self._spellings[key]

    def variable(self, name: str) -> str:
        text = "".join(self._variables.get(name, []))
        return "" if cause_of_doubt(text) else known_part(text)

    def function(self, name: str) -> Quoted:
        """One of verl's built-ins that the language lacks."""
        return Quoted(f"{self._functions}:{name}")

    def value(self, key: str, default: Any = None) -> Any:
        """A key's value, without marking it."""
        text = self.given.get(key, self.presets.get(key, ""))
        text = _INTERPOLATION.sub(lambda other: self.given.get(_earlier(other[1]), other[0]), text)
        if cause := cause_of_doubt(text) or ", ".join(_INTERPOLATION.findall(text)):
            raise RecipeError(f"{key} depends on {cause}. Add {key}=VALUE to this command")
        for name in UNSET.findall(text):
            effect = "is read without it" if known_part(text) else f"is taken as {default}"
            self.note(f"${name} is not set, so {key} {effect}.")
        value = parsed(known_part(text))
        return default if value is None else value

    def count(self, key: str, default: int, into: str, least: int = 1) -> int:
        value = self._read(key, default, into)
        if type(value) is not int or (value < least and value != default):
            raise RecipeError(f"{key} must be a whole number of at least {least}, and is {value!r}")
        return value

    def number(self, key: str, default: float, into: str) -> float:
        value = self._read(key, default, into)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise RecipeError(f"{key} must be a number, and is {value!r}")
        return value

    def flag(self, key: str, default: bool, into: str) -> bool:
        value = self._read(key, default, into if self.value(key) else f"{into}: off")
        if value not in (True, False):
            raise RecipeError(f"{key} must be True or False, and is {value!r}")
        return bool(value)

    def text(self, key: str, default: str, into: str) -> str:
        return str(self._read(key, default, into))

    def raw(self, key: str, default: str, into: str) -> str:
        """For two bounds such as `1_5`, which would be read as one number."""
        value = self.text(key, default, into)
        return known_part(self.given[key]).strip("'\"") if "_" in known_part(self.given.get(key, "")) else value

    def arguments(self, prefix: str, into: str) -> dict[str, object]:
        """The keys below `prefix`, as a block's entries."""
        keys = [key for key in self.given if re.fullmatch(rf"{re.escape(prefix)}\.[A-Za-z_]\w*", key, re.ASCII)]
        entries = {}
        for key in keys:
            name, value = key.rpartition(".")[2], self._read(key, None if known_part(self.given[key]) else "", into)
            if value is None or (isinstance(value, list) and None in value):
                self.unsupported(key, "a spec has no null; when allowed, the argument is left out")
            else:
                entries[name] = self._argument(name, value)
        return entries

    def items(self, key: str, default: Any, into: str) -> list[Any]:
        value = self._read(key, default, into)
        return value if isinstance(value, list) else [value]

    def choice(self, key: str, default: str, into: str, options: Mapping[str, T]) -> T:
        value = self.text(key, default, into)
        if value not in options:
            self.unsupported(key, f"distrl has {', '.join(options)}; when allowed, it takes {default}")
        return options.get(value, options[default])

    def one_of(self, key: str, into: str, options: tuple[str, ...]) -> str:
        """The first option is verl's default."""
        return self.choice(key, options[0], into, {option: option for option in options})

    def path(self, path: object) -> str:
        """A path that means the same wherever the spec is saved."""
        if _URL.match(str(path)):
            if self.secrets.masked(str(path)) != path:
                raise RecipeError(f"the URL {path} holds a secret, which a spec must not")
            return str(path)
        whole = str(path) if str(path).startswith("~") else os.path.join(*self._variables["PWD"], str(path))
        if cause := cause_of_doubt(whole):
            raise RecipeError(f"the path {path} depends on {cause}. Give it in full")
        return os.path.normpath(known_part(whole))

    def default_path(self, key: str, default: str, placeholder: str) -> str:
        """Where a script leaves a path for its user to fill in, verl's default would be a wrong guess."""
        if key not in self.given or known_part(self.given[key]):
            return default
        self.note(f"{key} is empty in the script: replace {placeholder} in the spec.")
        return placeholder

    def unsupported(self, key: str, reason: str, changes_maths: bool = True) -> None:
        self._mark(key, "unsupported", reason, changes_maths)

    def without_effect(self, pattern: str, reason: str) -> None:
        """Marks the matching keys that have no fate yet."""
        for key in self.left():
            if fnmatchcase(key, pattern):
                self._mark(key, "without effect", reason)

    def left(self) -> list[str]:
        return [key for key in self.given if key not in self.findings]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str) -> None:
        self.warnings += [text] * (text not in self.warnings)

    def _read(self, key: str, default: Any, into: str) -> Any:
        self.asked.add(key)
        if key in self.given and key not in self.findings:
            self._mark(key, "translated", into)
        return self.value(key, default)

    def _mark(self, key: str, fate: Fate, reason: str, changes_maths: bool = False) -> None:
        value = self.secrets.masked(known_part(self.given.get(key, "")), key.rpartition(".")[2])
        self.findings[key] = Finding(
            self._spellings.get(key, key), value, fate, self.secrets.masked(reason), changes_maths
        )

    def _argument(self, name: str, value: object) -> object:
        if isinstance(value, list):
            return [self._argument(name, item) for item in value]
        text, variables = self.secrets.replaced(name, str(value))
        for variable in variables:
            self.note(f"`{name}` holds a secret, so the spec names ${variable} for it. Set that to run it.")
        return Quoted(text) if variables or isinstance(value, str) else value


def _earlier(key: str) -> str:
    return next((old + key.removeprefix(new) for new, old in _EARLIER_NAMES.items() if key.startswith(new)), key)
