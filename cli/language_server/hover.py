"""What the word at the cursor means, and where it is defined."""

import os
import re
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

from distrl.cli import manual
from distrl.cli.language_server.cursor import Cursor, cursor_at, pipeline_values
from distrl.compiler.driver import compile_loaded
from distrl.compiler.estimate.describe import breakdown_notes, gib
from distrl.compiler.estimate.memory import memory_of
from distrl.compiler.estimate.workload import jobs_of
from distrl.compiler.graph.signatures import FUNCTIONS, METHODS
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import Deviceless, ModelRole
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Refusal
from distrl.dsl.schema.keys import keys_of
from distrl.dsl.schema.roles import Worker
from distrl.dsl.source import Source, Span
from distrl.dsl.spec import Spec
from distrl.dsl.values import quoted, symbol, written
from distrl.dsl.wording import shortened


def hover(spec: Spec, offset: int) -> tuple[str, Span] | None:
    """Markdown, and the word that it is about."""
    cursor = cursor_at(spec, offset)
    if cursor.word is None:
        return None
    text = _reference(spec, cursor, cursor.word.text) or _name(spec, cursor, cursor.word.text, offset)
    return (text, cursor.word.span) if text else None


def _is_keyword(cursor: Cursor) -> bool:
    return not cursor.frames and (not cursor.before or cursor.before[-1] == ":")


def _reference(spec: Spec, cursor: Cursor, word: str) -> str | None:
    if _is_keyword(cursor):
        pages = (manual.block_page(header, schema) for name, header, schema in manual.SECTIONS if name == word)
        return next(pages, manual.WORDS.get(word))
    if cursor.starts_entry and (schema := cursor.schema(spec)) and word in keys_of(schema):
        return manual.key_page(f"`{word}`", schema, keys_of(schema)[word])
    builtins = METHODS if cursor.before[-1:] == ["."] else FUNCTIONS
    if cursor.declaration == "pipeline" and cursor.after == "(" and word in builtins:
        return manual.builtin_page(builtins[word])
    if cursor.builtin and cursor.after == "=":
        return manual.builtin_page(cursor.builtin)
    return None


@lru_cache(maxsize=1)
def _plan(spec: Spec) -> Plan:
    """A spec that does not fit has no plan, and that is when its memory matters most."""
    return compile_loaded(spec, goal="lint", advise=False).sound


def _name(spec: Spec, cursor: Cursor, word: str, offset: int) -> str | None:
    plan = _plan(spec)
    if cursor.declaration == "pipeline" and word in pipeline_values(spec, offset):
        return _value(plan, word)
    declared = spec.declared.get(word)
    if declared is None or _is_label(cursor):
        return manual.WORDS.get(word)
    lines = [f"`{declared.keyword} {word}{f': {declared.kind}' if declared.kind else ''}`"]
    if declared.keyword == "param":
        try:
            return f"```\nparam {word} = {shortened(written(spec.evaluator.parameter(word)), 200)}\n```"
        except Refusal:
            return None
    if word in plan.roles:
        lines += _role(plan, word)
    elif word in plan.models:
        lines.append(", ".join(f"{key} = {written(value)}" for key, value in asdict(plan.models[word].shape).items()))
    elif pool := spec.pools.get(word):
        lines.append(f"Devices: {sum(pool.node_sizes):,} ({pool.device}). Nodes: {len(pool.node_sizes):,}.")
    elif data := spec.data.get(word):
        lines.append(f"Rows in a step: {data.batch}, each of at most {data.max_tokens:,} tokens.")
    return "\n\n".join(lines)


def _is_label(cursor: Cursor) -> bool:
    """A key, a method or an argument's name, which refers to no declaration."""
    return bool(cursor.frames) and (cursor.after == "=" or cursor.before[-1:] == ["."])


def _value(plan: Plan, name: str) -> str | None:
    value = next((call.result for call in plan.calls if call.result and name in call.result.names), None)
    if value is None:
        return None
    rows = "" if value.rows is None else f", {value.rows:,} rows"
    groups = f" in groups of {value.group}" if value.group > 1 else ""
    lineage = f"\n\nIts rows come from `{value.lineage}`." if value.lineage else ""
    return f"`{name}`: {value.type}{rows}{groups}{lineage}"


def _role(plan: Plan, name: str) -> list[str]:
    role = plan.roles[name]
    if isinstance(role, Deviceless):
        return []
    sizes = [
        f"{size} {count}" for size, count in asdict(role.parallel).items() if count > 1 or size in ("dp", "tp", "pp")
    ]
    devices = " + ".join(f"{part.pool}[{part.start}:{part.stop}]" for part in plan.process_sets[role.processes].devices)
    lines = [f"Layout: {', '.join(sizes)} on `{devices}`."]
    usages = (
        [usage for usage in memory_of(plan, jobs_of(plan)).devices if name in usage.roles]
        if isinstance(role, ModelRole)
        else []
    )
    if fullest := max(usages, key=lambda usage: usage.peak.total, default=None):
        limit = f" of {gib(fullest.limit_bytes)}" if fullest.limit_bytes else ""
        lines.append(f"Memory on its fullest device, estimated: {gib(fullest.peak.total)}{limit}.")
        lines.append("\n".join(f"- {note}" for note in breakdown_notes(fullest)))
    return lines


def definition(spec: Spec, offset: int) -> Span | None:
    cursor = cursor_at(spec, offset)
    if cursor.word is None:
        return _in_another_file(spec, offset)
    word = cursor.word.text
    if cursor.declaration == "pipeline" and cursor.before[-1:] == ["."]:
        owner = "".join(cursor.before[-2:-1])
        return spec.span(f"{owner}.method.{word}") if isinstance(spec.roles.get(owner), Worker) else None
    if _is_label(cursor):
        return None
    assigned = pipeline_values(spec, offset).get(word) if cursor.declaration == "pipeline" else None
    found = assigned or spec.declared.get(word)
    return found.span if found else None


def _in_another_file(spec: Spec, offset: int) -> Span | None:
    """An imported file, or the Python definition that "file.py:name" names."""
    nodes = (node for declaration in spec.files.get(spec.source, ()) for node in syntax.walk(declaration))
    text = next((n for n in nodes if isinstance(n, syntax.Text) and n.span.start <= offset <= n.span.end), None)
    if text is None:
        return None
    value = quoted(text.value, spec.source.folder)
    if (named := symbol(value)) is None:
        return next((Span(file, 0, 0) for file in spec.files if os.path.abspath(file.name) == value.path), None)
    try:
        source = Source(named.file, spec.read(Path(named.file)), Path(named.file))
    except (OSError, ValueError):
        return None
    found = re.search(rf"^(?:async +def|def|class) +({re.escape(named.name)})\b", source.text, re.MULTILINE)
    return Span(source, *(found.span(1) if found else (0, 0)))
