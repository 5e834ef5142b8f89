"""Changes a spec's text, and leaves the rest of it as the user wrote it."""

from collections.abc import Iterable, Mapping
from typing import Any

from distrl.dsl import syntax
from distrl.dsl.diagnostic import Edit, Fix
from distrl.dsl.source import Source, Span
from distrl.dsl.spec import Spec
from distrl.dsl.values import written


def apply_edits(edits: Iterable[Edit]) -> dict[Source, str]:
    """The new text of each source that the edits touch."""
    texts: dict[Source, str] = {}
    for (source, start, end), text in sorted(edits, key=lambda edit: edit.span[1:])[::-1]:
        old = texts.get(source, source.text)
        texts[source] = old[:start] + text + old[end:]
    return texts


def set_keys(spec: Spec, values: Mapping[str, object]) -> Fix:
    """Edits that set keys where they are written, or add them, whatever `--set` overrides.

    A `str` value is written without quotes. A key whose declaration is in no file gives no edit.
    """
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *path, last = key.split(".")
        if path[1:2] in (["method"], ["source"]) and len(path) > 2:
            path[1:3] = [" ".join(path[1:3])]
        branch = tree
        for word in path:
            branch = branch.setdefault(word, {})
        branch[last] = written(value)
    edits: list[Edit] = []
    for declaration in (found for file in spec.files.values() for found in file):
        if isinstance(declaration, syntax.Param) and isinstance(tree.get(declaration.name.name), str):
            edits.append(Edit(declaration.value.span, tree.pop(declaration.name.name)))
        elif isinstance(declaration, syntax.Block):
            name = (declaration.name or declaration.keyword).name
            if isinstance(tree.get(name), dict):
                edits += _edit_block(spec, declaration, tree.pop(name))
    return Fix("set " + ", ".join(f"`{key} = {written(value)}`" for key, value in values.items()), tuple(edits))


def _edit_block(spec: Spec, block: syntax.Block, wanted: dict[str, Any]) -> list[Edit]:
    edits: list[Edit] = []
    for entry in block.entries:
        if isinstance(entry, syntax.Assign):
            if isinstance(wanted.get(entry.name.name), str):
                edits.append(Edit(_value_span(spec, entry.value), wanted.pop(entry.name.name)))
        elif isinstance(wanted.get(name := " ".join(word.name for word in entry[:2] if word)), dict):
            edits += _edit_block(spec, entry, wanted.pop(name))
    return [*edits, _addition(block, _entries(wanted))] if wanted else edits


def _value_span(spec: Spec, value: syntax.Expr) -> Span:
    """A parameter that only this key uses is changed in its place, so that it does not fall out of use."""
    if not isinstance(value, syntax.Name) or value.name not in spec.evaluator.params:
        return value.span
    declarations = [found for file in spec.files.values() for found in file]
    uses = sum(name.name == value.name for found in declarations for name in syntax.used_names(found))
    params = (found for found in declarations if isinstance(found, syntax.Param) and found.name.name == value.name)
    return next((param.value.span for param in params if uses == 1), value.span)


def _entries(wanted: dict[str, Any]) -> list[str]:
    return [
        f"{name} {{ {', '.join(_entries(value))} }}" if isinstance(value, dict) else f"{name} = {value}"
        for name, value in wanted.items()
    ]


def _addition(block: syntax.Block, entries: list[str]) -> Edit:
    source, closer = block.span.source, block.span.end - 1
    line_start = source.line_starts[source.position(closer)[0] - 1]
    if not (before_closer := source.text[line_start:closer]).strip():
        last_line = source.line(block.entries[-1].span.line) if block.entries else f"{before_closer}  "
        indent = last_line[: len(last_line) - len(last_line.lstrip())] or f"{before_closer}  "
        return Edit(Span(source, line_start, line_start), "".join(indent + entry + source.newline for entry in entries))
    end = line_start + len(before_closer.rstrip())
    comma = "" if source.text[end - 1] in "{," else ","
    return Edit(Span(source, end, closer), f"{comma} {', '.join(entries)} ")
