"""Hydra's overrides and values, and a config file of the user's own."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.files import read_yaml
from distrl.compiler.importers.verl.marks import UNSET, cause_of_doubt, known_part

_OVERRIDE = re.compile(r"(~|\+{0,2})([\w.@/-]+)(?:=(.*))?", re.DOTALL)
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\\.|.""", re.DOTALL)
_WORDS = {"null": None, "true": True, "false": False}
_OPTIONS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
_MOST_KEYS = 5000


def overrides(arguments: Iterable[str], notes: list[str]) -> dict[str, str]:
    """Each key's text. A mapping gives a key for each of its items."""
    found: dict[str, str] = {}
    words = iter(arguments)
    for word in words:
        word = _OPTIONS.get(word, word)
        override = _OVERRIDE.fullmatch(f"{word}={next(words, '')}" if word in _OPTIONS.values() else word)
        if override and (override[3] is not None or override[1] == "~"):
            found.update(_leaves(override[2], "null" if override[1] == "~" else override[3]))
        elif cause := cause_of_doubt(word):
            raise RecipeError(f"an argument depends on {cause}: write it out in the script")
        elif known_part(word).isspace():
            raise RecipeError("an argument is blank: a `\\` that continues a line must have nothing after it")
        elif known_part(word):
            raise RecipeError(f"the argument {known_part(word)!r} is not a Hydra override, KEY=VALUE")
        else:
            notes += [f"${name} is not set, so it adds no overrides." for name in UNSET.findall(word)]
    return found


def parsed(text: str) -> Any:
    text = text.strip()
    if text[:1] + text[-1:] == "[]":
        return [parsed(item) for item in _items(text[1:-1])]
    if len(text) > 1 and text[0] + text[-1] in ("''", '""'):
        # Backslashes escape only where they stand before a quote.
        return re.sub(rf"(\\+)({text[0]}|\Z)", lambda run: run[1][: len(run[1]) // 2] + run[2], text[1:-1])
    for kind in (int, float):
        try:
            if math.isfinite(number := kind(text)):
                return number
        except (ValueError, OverflowError):
            continue
    return _WORDS.get(text.lower(), re.sub(r"\\([\\()[\]{}:=, ])", r"\1", text) or None)


def config_file(path: Path, bases: Collection[str]) -> tuple[str, dict[str, str]]:
    """Which of verl's own configs the file builds on, and its keys as overrides."""
    content = read_yaml(path)
    content.pop("hydra", None)
    defaults = content.pop("defaults", None)
    # Before verl's config, `_self_` would give way to it.
    match defaults[:-1] if isinstance(defaults, list) and defaults[-1:] == ["_self_"] else defaults:
        case [str(base)] if base in bases:
            pass
        case [str(base), {"override model_engine": engine}] if base in bases:
            content["model_engine"] = engine
        case _:
            raise RecipeError(
                "its `defaults` must name one of verl's own configs, such as ppo_trainer, and then only _self_"
            )
    keys: dict[str, str] = {}
    for count, (key, text) in enumerate(_flattened("", content)):
        if count > _MOST_KEYS:
            raise RecipeError(f"it has more than {_MOST_KEYS:,} keys")
        keys[key] = text
    return base, keys


def _items(text: str) -> list[str]:
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "[{") - (token in "]}")
        items += [""] * (token == "," and not depth)
        items[-1] += "" if token == "," and not depth else token
    return [item for item in items if item.strip()]


def _leaves(key: str, text: str) -> Iterator[tuple[str, str]]:
    items = [item.partition(":") for item in _items(text[1:-1])] if text[:1] + text[-1:] == "{}" else None
    if items is None or not all(colon and re.fullmatch(r"\s*\w+\s*", name) for name, colon, _ in items):
        yield key, text
        return
    for name, _, value in items:
        yield from _leaves(f"{key}.{name.strip()}", value.strip())


def _flattened(prefix: str, content: dict[Any, Any]) -> Iterator[tuple[str, str]]:
    for name, value in content.items():
        if isinstance(value, dict):
            yield from _flattened(f"{prefix}{name}.", value)
        elif name != "_target_":
            yield f"{prefix}{name}", _written(value, nested=False)


def _written(value: object, nested: bool) -> str:
    if isinstance(value, list):
        return "[..]" if nested else f"[{','.join(_written(item, nested=True) for item in value)}]"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    text = "{..}" if isinstance(value, dict) else str(value)
    # OmegaConf reads 1e-6 as a number, where YAML has text.
    if re.fullmatch(r"[\d.]+e-?\d+|\$\{[\w.]+}", text):
        return text
    return "'" + re.sub(r"(\\*)('|\Z)", lambda run: run[1] * 2 + "\\'" * len(run[2]), text) + "'"
