"""From a script to a spec that has been compiled, with the fate of each key."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from distrl.compiler.driver import compile_loaded
from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.keys import classify_the_rest
from distrl.compiler.importers.verl.layouts import Choice
from distrl.compiler.importers.verl.secrets import Secrets
from distrl.compiler.importers.verl.settings import Finding, Settings
from distrl.compiler.importers.verl.shell import Launch, find_launch, read_script
from distrl.compiler.importers.verl.translation import Translation
from distrl.dsl.formatter import formatted
from distrl.dsl.load import load_text
from distrl.dsl.source import Source

_TRAINERS = ("verl.trainer.main_ppo", "recipe.dapo.main_dapo")
_OTHER_TASKS = ("sft", "generation", "main_eval")
_DEVICES = {"h100": "h100", "h800": "h100", "h200": "h200", "h20": "h20", "b200": "b200", "v100": "v100"}
_DEVICES |= {"a100": "a100_80g", "a800": "a100_80g", "96gb": "h20"}
_NAMED_DEVICE = re.compile(rf"(?<![a-z\d])({'|'.join(_DEVICES)})(?![a-z\d])", re.IGNORECASE)

# verl's engines use memory differently from ours, so a script's own tuning gives way, as little of it as possible.
_CONCESSIONS: tuple[tuple[Choice, ...], ...] = (
    (),
    ("micro-batches",),
    ("generator sizes",),
    ("offloading and recomputation",),
    ("micro-batches", "generator sizes"),
    ("micro-batches", "generator sizes", "offloading and recomputation"),
    ("micro-batches", "generator sizes", "offloading and recomputation", "parallel sizes"),
)


@dataclass(frozen=True)
class Imported:
    text: str
    findings: list[Finding]
    notes: list[str]
    errors: list[str]  # that compiling the spec gives
    left_open: tuple[Choice, ...] = ()


def import_script(
    script: Path, arguments: Sequence[str], environment: Mapping[str, str], device: str | None, functions: str
) -> Imported:
    """`arguments` are the script's own, and overrides that win over it. `functions` is where verl_functions.py is."""
    text = read_script(script)
    overrides = [argument for argument in arguments if "=" in argument]
    launch = find_launch(text, script, [argument for argument in arguments if "=" not in argument], environment)
    if any(task in launch.program for task in _OTHER_TASKS):
        raise RecipeError(f"line {launch.line} starts {launch.program}, and only reinforcement learning is imported")
    named = _NAMED_DEVICE.search(f"{script.name}\n{text}")
    chosen = device or (_DEVICES[named[1].lower()] if named else "h100")
    source = f", as the script names {named[1]}" if named else ""
    notes = [] if device else [f"The device is {chosen}{source}; --device sets another."]

    secrets = Secrets(launch.variables)
    attempts: list[Imported | RecipeError] = []
    for left_open in _CONCESSIONS:
        try:
            imported = _translate(launch, overrides, chosen, functions, left_open, notes, secrets)
        except RecipeError as error:  # it may be about a key that a later attempt leaves unread
            attempts.append(RecipeError(secrets.masked(str(error))))
            continue
        if not imported.errors:
            if attempts:
                cause = attempts[0].errors[0] if isinstance(attempts[0], Imported) else attempts[0]
                imported.notes.append(f"The compiler picks the {', '.join(left_open)}. With the script's own: {cause}.")
            return imported
        attempts.append(imported)
    if isinstance(attempts[0], RecipeError):
        raise attempts[0]
    return attempts[0]


def _translate(
    launch: Launch,
    overrides: list[str],
    device: str,
    functions: str,
    left_open: tuple[Choice, ...],
    notes: list[str],
    secrets: Secrets,
) -> Imported:
    settings = Settings([*launch.arguments, *overrides], launch.folder, secrets)
    if launch.program not in _TRAINERS:
        settings.unsupported(launch.program, "what this program adds to verl.trainer.main_ppo is not known")
    text = Translation(settings, device, functions, left_open).text()
    classify_the_rest(settings)
    spec = load_text(text)
    errors = [
        secrets.masked(found.message)
        for found in compile_loaded(spec, goal="lint", advise=False).diagnostics
        if found.severity == "error"
    ]
    return Imported(
        text if errors else formatted(Source("spec.dsl", text)),
        sorted(settings.findings.values(), key=lambda finding: finding.key),
        [secrets.masked(note) for note in notes + launch.notes + settings.notes],
        errors,
        left_open,
    )
