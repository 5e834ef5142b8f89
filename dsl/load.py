"""From a file to a `Spec`. All reading goes through the `read` argument."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from distrl.dsl import limits, syntax
from distrl.dsl.checks import OVER_LIMIT, UNREADABLE_FILE, UNUSED_PARAMETER
from distrl.dsl.conflicts import conflicts
from distrl.dsl.declare import declare
from distrl.dsl.diagnostic import Diagnostic, Refusal
from distrl.dsl.overrides import find_target, key_value, parameter_value, parse_setting, with_entry, without_rival
from distrl.dsl.parser import parse
from distrl.dsl.schema.base import Schema
from distrl.dsl.schema.blocks import Cluster, Data, Experiment, Health, Model, Pool
from distrl.dsl.schema.keys import schema_of
from distrl.dsl.schema.roles import ModelRole, Role
from distrl.dsl.source import Source, Span
from distrl.dsl.spec import Reader, Setting, Spec
from distrl.dsl.sweeps import sweep_axes
from distrl.dsl.validate import BlockValidator

_MOST_READ = 2**26  # far more than a spec may have, and enough for a tokenizer.json


def read_text(path: Path) -> str:
    # Line endings stay as saved, so that edits keep them.
    with path.open(encoding="utf-8-sig", newline="") as file:
        return file.read(_MOST_READ)


def load(path: Path, overrides: Iterable[str | Setting] = (), read: Reader = read_text) -> Spec:
    try:
        text = read(path)
    except (OSError, ValueError) as error:
        spec = Spec(Source(str(path), "", path), tuple(overrides), read)
        spec.names_known = False
        spec.diagnostics.append(unreadable(path, error, Span(spec.source, 0, 0)))
        return spec
    return load_text(text, overrides, path, read)


def load_text(
    text: str, overrides: Iterable[str | Setting] = (), path: Path = Path("spec.dsl"), read: Reader = read_text
) -> Spec:
    spec = Spec(parse(str(path), text, path).source, tuple(overrides), read)
    _gather(spec, path, text, {os.path.abspath(path)}, depth=0)
    sweep = declare(spec)
    spoilt = _apply_settings(spec)
    for name, block in spec.blocks.items():
        if len(spec.diagnostics) > limits.DIAGNOSTICS:
            break
        _validate(spec, name, block, keep=name not in spoilt)
    if sweep:
        spec.sweep = sweep_axes(spec, sweep)
    _check_unused(spec)
    return spec


def overridden(spec: Spec, settings: Iterable[str | Setting]) -> Spec:
    """With further overrides, such as "actor.parallel.tp=4". No file is read or parsed again."""
    return reload(spec, (*spec.settings, *settings))


def reload(spec: Spec, settings: Iterable[str | Setting], changed: Mapping[Source, str] | None = None) -> Spec:
    """The spec again from the texts that it was loaded from, some of them `changed`."""
    texts = {source.path: (changed or {}).get(source, source.text) for source in spec.files}
    return load(spec.source.path or Path(), settings, lambda path: texts[path] if path in texts else spec.read(path))


def unreadable(path: Path, error: OSError | ValueError, span: Span) -> Diagnostic:
    if isinstance(error, UnicodeDecodeError):
        line = error.object[: error.start].count(b"\n") + 1
        note = f"line {line} holds the byte 0x{error.object[error.start]:02X}"
        return UNREADABLE_FILE(f"`{path}` is not UTF-8 text", span, notes=[note], help="save it as UTF-8")
    return UNREADABLE_FILE(f"cannot read `{path}`: {(getattr(error, 'strerror', None) or str(error)).lower()}", span)


def _gather(spec: Spec, path: Path, text: str, seen: set[str], depth: int) -> None:
    """Adds a file and its imports. A file joins once, however often it is imported."""
    parsed = parse(str(path), text, path)
    spec.files[parsed.source] = parsed.declarations
    spec.diagnostics += parsed.diagnostics
    for declaration in parsed.declarations:
        if not isinstance(declaration, syntax.Import):
            continue
        imported, span = Path(os.path.normpath(path.parent / declaration.path.value)), declaration.path.span
        if os.path.abspath(imported) in seen:
            continue
        seen.add(os.path.abspath(imported))
        if depth >= limits.IMPORT_DEPTH or len(seen) > limits.FILES:
            message = f"a spec has at most {limits.FILES} files, imported at most {limits.IMPORT_DEPTH} deep"
            spec.diagnostics.append(OVER_LIMIT(message, span))
            spec.names_known = False
            return
        try:
            imported_text = spec.read(imported)
        except (OSError, ValueError) as error:
            spec.diagnostics.append(unreadable(imported, error, span))
            spec.names_known = False
        else:
            _gather(spec, imported, imported_text, seen, depth + 1)


def _apply_settings(spec: Spec) -> set[str]:
    """Returns the blocks that an override failed on. Parameters go first, since keys' values may use them."""
    params = spec.evaluator.params
    written = dict(params)
    key_settings = []
    for given in spec.settings:
        try:
            setting = parse_setting(given) if isinstance(given, str) else given
            if (name := setting.key.name) not in params:
                key_settings.append(setting)
                continue
            params[name], definition = None, written[name]
            params[name] = _entry(setting, setting.key, parameter_value(setting, definition and definition.value))
        except Refusal as refusal:
            spec.report(refusal)
    for name in params:
        try:
            spec.evaluator.parameter(name)
        except Refusal:
            continue
    spoilt = set()
    for setting in key_settings:
        try:
            target = find_target(spec, setting.key)
            entry = _entry(setting, target.key, key_value(spec, setting, target.form))
        except Refusal as refusal:
            spec.report(refusal)
            spoilt.add(setting.key.name.partition(".")[0])
            continue
        word = syntax.Name(target.block, setting.key.span)
        block = spec.blocks.get(target.block) or syntax.Block(word, None, None, (), word.span)
        spec.blocks[target.block] = with_entry(without_rival(block, target), target.within, entry)
    return spoilt


def _entry(setting: Setting, name: syntax.Name, value: syntax.Expr) -> syntax.Assign:
    from_command_line = setting.span.source.path is None
    return syntax.Assign(name, value, setting.key.span.to(setting.span) if from_command_line else setting.span)


def _validate(spec: Spec, name: str, block: syntax.Block, *, keep: bool) -> None:
    schema = schema_of(block.keyword.name, block.kind and block.kind.name, syntax.key_names(block))
    valid = BlockValidator(spec, name, block, schema).validate() if schema else None
    problems = list(conflicts(spec, name, valid)) if valid else []
    spec.diagnostics += problems
    if problems:
        spec.doubtful.add(name)
    # No other check rests on which of a model role's conflicting keys was meant.
    if valid and keep and (not problems or isinstance(valid, ModelRole)):
        _store(spec, name, valid)


def _store(spec: Spec, name: str, block: Schema) -> None:
    match block:
        case Experiment():
            spec.experiment = block
        case Cluster():
            spec.cluster = block
        case Health():
            spec.health = block
        case Model():
            spec.models[name] = block
        case Pool():
            spec.pools[name] = block
        case Data():
            spec.data[name] = block
        case _ if isinstance(block, Role):
            spec.roles[name] = block


def _check_unused(spec: Spec) -> None:
    own = [found for found in spec.files[spec.source] if isinstance(found, syntax.Param)]
    if not own or spec.is_library or not spec.ok:
        return
    trees = [found for file in spec.files.values() for found in file]
    overridden = spec.blocks.values() if spec.settings else ()
    used = {name.name for tree in (*trees, *overridden) for name in syntax.used_names(tree)}
    for param in own:
        if param.name.name not in used:
            message = f"parameter `{param.name.name}` is never used"
            spec.diagnostics.append(UNUSED_PARAMETER(message, param.name.span, help="use it as a value, or remove it"))
