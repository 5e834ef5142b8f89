"""A launch's Hydra overrides, and what became of each."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.secrets import Secrets
from distrl.compiler.importers.verl.shell_words import UNSET, cause_of_doubt, known_part

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
ROLLOUT, REF = "actor_rollout_ref.rollout", "actor_rollout_ref.ref"

Fate = Literal["translated", "without effect", "unsupported"]
T = TypeVar("T")

_OVERRIDE = re.compile(r"(~|\+{0,2})([\w.@/-]+)(?:=(.*))?", re.DOTALL)
_ITEM = re.compile(r"""(?:'[^']*'|"[^"]*"|[^,])+""")
_INTERPOLATION = re.compile(r"\$\{([^}]*)}")
_WORDS = {"null": None, "true": True, "false": False}
# verl has moved its keys for rewards, and takes both names. The first beginning that matches counts.
_EARLIER_NAMES = {
    "reward.custom_reward_function.": "custom_reward_function.",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward.reward_model.model_path": "reward_model.model.path",
    "reward.reward_model.": "reward_model.",
    "reward.": "reward_model.",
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

    def __init__(self, arguments: Iterable[str], folder: str, secrets: Secrets) -> None:
        self.secrets = secrets
        self.notes: list[str] = []
        self.findings: dict[str, Finding] = {}
        self.given: dict[str, str] = {}
        self._folder = folder
        self._spellings: dict[str, str] = {}
        words = iter(arguments)
        for word in words:
            self._add(f"{word}={next(words, '')}" if word in ("--config-name", "--config-path") else word)

    def value(self, key: str, default: Any = None) -> Any:
        """A key's value, without marking it."""
        text = _INTERPOLATION.sub(lambda other: self.given.get(_earlier(other[1]), other[0]), self.given.get(key, ""))
        if cause := cause_of_doubt(text) or ", ".join(_INTERPOLATION.findall(text)):
            raise RecipeError(f"{key} depends on {cause}. Add {key}=VALUE to this command")
        for name in UNSET.findall(text):
            effect = "is read without it" if known_part(text) else f"is taken as {default}"
            self.note(f"${name} is not set, so {key} {effect}.")
        value = _parsed(known_part(text))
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

    def items(self, key: str, default: Any, into: str) -> list[Any]:
        value = self._read(key, default, into)
        return value if isinstance(value, list) else [value]

    def choice(self, key: str, default: str, into: str, options: Mapping[str, T]) -> T:
        value = self.text(key, default, into)
        if value not in options:
            self.unsupported(key, f"distrl has {', '.join(options)}; when allowed, it takes {default}")
        return options.get(value, options[default])

    def path(self, path: object) -> str:
        """A path that means the same wherever the spec is saved."""
        whole = str(path) if str(path).startswith("~") else os.path.join(self._folder, str(path))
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

    def _read(self, key: str, default: Any, into: str) -> Any:
        if key in self.given and key not in self.findings:
            self._mark(key, "translated", into)
        return self.value(key, default)

    def _mark(self, key: str, fate: Fate, reason: str, changes_maths: bool = False) -> None:
        value = self.secrets.masked(known_part(self.given.get(key, "")), key.rpartition(".")[2])
        self.findings[key] = Finding(self._spellings.get(key, key), value, fate, reason, changes_maths)

    def _add(self, word: str) -> None:
        override = _OVERRIDE.fullmatch(word)
        if override and (override[3] is not None or override[1] == "~"):
            key = _earlier(override[2])
            self.given[key], self._spellings[key] = "null" if override[1] == "~" else override[3], override[2]
        elif cause := cause_of_doubt(word):
            raise RecipeError(f"an argument depends on {cause}: write it out in the script")
        elif known_part(word).isspace():
            raise RecipeError("an argument is blank: a `\\` that continues a line must have nothing after it")
        elif known_part(word):
            raise RecipeError(f"the argument {known_part(word)!r} is not a Hydra override, KEY=VALUE")
        else:
            self.notes += [f"${name} is not set, so it adds no overrides." for name in UNSET.findall(word)]


def _earlier(key: str) -> str:
    return next((old + key.removeprefix(new) for new, old in _EARLIER_NAMES.items() if key.startswith(new)), key)


def _parsed(text: str) -> Any:
    text = text.strip()
    if text[:1] + text[-1:] == "[]":
        return [_parsed(item) for item in _ITEM.findall(text[1:-1]) if item.strip()]
    if len(text) > 1 and text[0] + text[-1] in ("''", '""'):
        return text[1:-1]
    for kind in (int, float):
        try:
            if math.isfinite(number := kind(text)):
                return number
        except (ValueError, OverflowError):
            continue
    return _WORDS.get(text.lower(), text or None)
