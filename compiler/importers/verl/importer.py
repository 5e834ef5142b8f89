"""From a script to a spec that has been compiled, with the fate of each key."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from distrl.compiler.driver import compile_loaded
from distrl.compiler.importers.verl.data import RowCounter
from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.files import read_text
from distrl.compiler.importers.verl.keys import classify_the_rest
from distrl.compiler.importers.verl.layouts import Choice
from distrl.compiler.importers.verl.secrets import Secrets
from distrl.compiler.importers.verl.settings import Finding, Settings
from distrl.compiler.importers.verl.translation import Translation
from distrl.dsl.formatter import formatted
from distrl.dsl.load import load_text
from distrl.dsl.source import Source
from distrl.dsl.spec import Spec

_EXTRA = ("tree_sitter", "tree_sitter_bash", "yaml")
_OTHER_TASKS = ("sft", "generation", "main_eval")
_DEVICES = {"h100": "h100", "h800": "h100", "h200": "h200", "h20": "h20", "b200": "b200", "v100": "v100"}
_DEVICES |= {"a100": "a100_80g", "a800": "a100_80g", "96gb": "h20"}
_NAMED_DEVICE = re.compile(rf"(?<![a-z\d])({'|'.join(_DEVICES)})(?![a-z\d])", re.IGNORECASE)

# verl's engines use memory differently from ours, so a script's own tuning gives way, as little of it as possible.
_TUNING: tuple[tuple[Choice, ...], ...] = (
    (),
    ("micro-batches",),
    ("generator sizes",),
    ("offloading and recomputation",),
    ("micro-batches", "generator sizes"),
    ("micro-batches", "generator sizes", "offloading and recomputation"),
    ("micro-batches", "generator sizes", "offloading and recomputation", "parallel sizes"),
)
_CONCESSIONS: tuple[tuple[Choice, ...], ...] = (*_TUNING, *((*each, "sampling engine") for each in _TUNING))


@dataclass(frozen=True)
class Imported:
    text: str
    findings: list[Finding]
    warnings: list[str]
    notes: list[str]
    errors: list[str]  # that compiling the spec gives
    left_open: tuple[Choice, ...] = ()


def import_script(
    script: Path,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    device: str | None,
    functions: str,
    fetch_configs: Callable[[Spec], None] | None = None,
    rows_of: RowCounter = lambda path: None,
) -> Imported:
    """`arguments` are the script's own, and overrides that win over it. `functions` is where verl_functions.py is."""
    if not all(map(find_spec, _EXTRA)):
        raise RecipeError('reading it needs the `verl` extra: pip install "distrl[verl]"')
    from distrl.compiler.importers.verl.shell.commands import find_launch

    text = read_text(script)
    overrides = [argument for argument in arguments if "=" in argument]
    launch = find_launch(text, script, [argument for argument in arguments if "=" not in argument], environment)
    if any(task in launch.program for task in _OTHER_TASKS):
        raise RecipeError(f"line {launch.line} starts {launch.program}, and only reinforcement learning is imported")
    named = _NAMED_DEVICE.search(f"{script.name}\n{text}")
    chosen = device or (_DEVICES[named[1].lower()] if named else "h100")
    source = f", as the script names {named[1]}" if named else ""
    notes = [] if device else [f"The device is {chosen}{source}; --device sets another."]

    def translate(left_open: tuple[Choice, ...]) -> tuple[Settings, str]:
        settings = Settings([*launch.arguments, *overrides], launch.variables, functions)
        settings.warnings += launch.notes
        spec = Translation(settings, launch.program, chosen, left_open, rows_of).text()
        classify_the_rest(settings)
        return settings, spec

    try:
        if fetch_configs:
            fetch_configs(load_text(translate(_CONCESSIONS[-1])[1]))
        return _first_that_compiles(translate, notes)
    except RecipeError as error:
        raise RecipeError(Secrets(launch.variables).masked(str(error))) from None
    except RecursionError:
        raise RecipeError("a value nests too deeply") from None


def _first_that_compiles(translate: Callable[[tuple[Choice, ...]], tuple[Settings, str]], notes: list[str]) -> Imported:
    """If none does, the one with most left open has the errors that no tuning mends."""
    errors_of = cache(_errors)
    cause, result = "", None
    for left_open in _CONCESSIONS:
        try:
            settings, text = translate(left_open)
        except RecipeError as error:  # it may be about a key that a later attempt leaves unread
            if left_open == _CONCESSIONS[-1]:
                raise
            cause = cause or str(error)
            continue
        errors = errors_of(text)
        if "sampling engine" not in left_open or not errors or not result:
            result = settings, text, errors, left_open
        if not errors:
            break
        cause = cause or errors[0]
    assert result
    settings, text, errors, left_open = result
    if left_open and not errors:
        settings.note(f"The compiler picks the {', '.join(left_open)}. With the script's own: {cause}.")
    return Imported(
        text if errors else formatted(Source("spec.dsl", text)),
        sorted(settings.findings.values(), key=lambda finding: finding.key),
        [settings.secrets.masked(warning) for warning in settings.warnings],
        [settings.secrets.masked(note) for note in notes + settings.notes],
        [settings.secrets.masked(error) for error in errors],
        left_open,
    )


def _errors(text: str) -> list[str]:
    diagnostics = compile_loaded(load_text(text), goal="lint", advise=False).diagnostics
    return [found.message for found in diagnostics if found.severity == "error"]
