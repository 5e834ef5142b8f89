"""The keys, names and words that can stand at the cursor."""

from collections.abc import Iterable, Iterator

from lsprotocol.types import CompletionItem
from lsprotocol.types import CompletionItemKind as Kind

from distrl.cli.language_server.cursor import Cursor, cursor_at, pipeline_values
from distrl.compiler.graph.signatures import FUNCTIONS, METHODS, Builtin
from distrl.dsl.schema.base import Schema
from distrl.dsl.schema.forms import Form
from distrl.dsl.schema.keys import KINDS, keys_of, schema_of
from distrl.dsl.schema.roles import Worker
from distrl.dsl.spec import Spec
from distrl.dsl.syntax import KEYWORDS, key_names

Items = Iterator[CompletionItem]


def completions(spec: Spec, offset: int) -> Items:
    cursor = cursor_at(spec, offset)
    if cursor.in_prose:
        return
    if cursor.declaration == "param" and (cursor.frames or "=" in cursor.before):
        yield from _declared(spec, "param")
    elif not cursor.frames:
        kinds = KINDS.get(cursor.declaration, ()) if cursor.before[-1:] == [":"] else ()
        yield from _words(kinds if cursor.before else KEYWORDS, Kind.Keyword)
    elif cursor.declaration == "pipeline":
        yield from _in_pipeline(spec, cursor, offset)
    elif cursor.declaration == "sweep":
        yield from _in_sweep(spec, cursor)
    elif cursor.starts_entry:
        yield from _keys(cursor.schema(spec), insert_sign=cursor.after not in ("=", "{"))
    else:
        schema = cursor.schema(spec)
        key = keys_of(schema).get(cursor.key or "") if schema else None
        yield from _values(spec, key.form if key else None)


def _words(words: Iterable[str], kind: Kind) -> Items:
    return (CompletionItem(label=word, kind=kind) for word in words)


def _declared(spec: Spec, *keywords: str | None) -> Items:
    for name, (keyword, kind, _) in spec.declared.items():
        if keyword in keywords:
            yield CompletionItem(label=name, kind=Kind.Variable, detail=kind or keyword)


def _keys(schema: type[Schema] | None, *, insert_sign: bool) -> Items:
    for key in keys_of(schema).values() if schema else ():
        yield CompletionItem(
            label=key.name,
            kind=Kind.Property,
            detail="block" if key.is_block or not key.form else key.form.description,
            documentation=key.description,
            insert_text=f"{key.name} = " if insert_sign and not key.is_block else key.name,
        )


def _values(spec: Spec, form: Form | None) -> Items:
    yield from _words(form.words if form else (), Kind.EnumMember)
    yield from _declared(spec, form.refers_to if form else None, "param")


def _builtins(builtins: Iterable[Builtin], kind: Kind) -> Items:
    for builtin in builtins:
        yield CompletionItem(label=builtin.name, kind=kind, detail=builtin.signature, documentation=builtin.description)


def _in_pipeline(spec: Spec, cursor: Cursor, offset: int) -> Items:
    if cursor.before[-1:] == ["."]:
        name = "".join(cursor.before[-2:-1])
        role, declared = spec.roles.get(name), spec.declared.get(name)
        yield from _words(role.method if isinstance(role, Worker) else (), Kind.Method)
        yield from _builtins(
            (found for found in METHODS.values() if declared and declared.kind in found.kinds), Kind.Method
        )
        return
    for name, takes, _ in cursor.builtin.parameters if cursor.builtin else ():
        if not cursor.before:
            yield CompletionItem(label=name, kind=Kind.Property, insert_text=f"{name} = ")
        elif name == cursor.key and isinstance(takes, Form):
            yield from _values(spec, takes)
            return
    yield from _words(pipeline_values(spec, offset), Kind.Variable)
    yield from _declared(spec, "role", "data", "param")
    yield from _builtins(FUNCTIONS.values(), Kind.Function)
    following = {"when": ["step"], "evaluate": ["every"]}.get(" ".join(cursor.before), [])
    yield from _words(("every", "when", "evaluate") if cursor.starts_entry else following, Kind.Keyword)


def _in_sweep(spec: Spec, cursor: Cursor) -> Items:
    if cursor.starts_entry:
        yield from _words(("vary", "grow"), Kind.Keyword)
    elif cursor.before[-1:] != ["."]:
        yield from _declared(spec, "param", "experiment", "model", "pool", "data", "role")
    elif block := spec.blocks.get("".join(cursor.before[1:2])):
        schema = schema_of(block.keyword.name, block.kind and block.kind.name, key_names(block))
        for word in cursor.before[3::2]:
            key = keys_of(schema).get(word) if schema else None
            schema = key.schema if key else None
        yield from _keys(schema, insert_sign=False)
