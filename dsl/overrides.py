"""`--set KEY=VALUE`: finds what the key names, and puts the value into the syntax tree."""

from functools import lru_cache
from typing import NamedTuple

from distrl.dsl import limits, syntax
from distrl.dsl.checks import BAD_OVERRIDE, OVER_LIMIT
from distrl.dsl.diagnostic import Refusal
from distrl.dsl.foreign_keys import counterpart
from distrl.dsl.key_errors import unknown_key
from distrl.dsl.parser import parse_expression
from distrl.dsl.schema.forms import Constant, Form, Many
from distrl.dsl.schema.keys import keys_of, schema_of
from distrl.dsl.source import Source, Span
from distrl.dsl.spec import Setting, Spec
from distrl.dsl.values import Devices, Quoted, Word
from distrl.dsl.wording import closest, listing, shortened

_RIVALS = (("steps", "passes"), ("micro_batch", "micro_tokens"), ("function", "rule"))


class Header(NamedTuple):
    keyword: syntax.Name
    name: syntax.Name | None = None


class Target(NamedTuple):
    """A key of a block."""

    block: str
    within: tuple[Header, ...]
    key: syntax.Name
    form: Form

    @property
    def dotted(self) -> str:
        words = [word.name for header in self.within for word in header if word]
        return ".".join([self.block, *words, self.key.name])


@lru_cache(maxsize=1024)
def parse_setting(text: str) -> Setting:
    if len(text) > limits.FILE_CHARACTERS:
        message = f"a `--set` has more than {limits.FILE_CHARACTERS:,} characters"
        raise Refusal(OVER_LIMIT(message, Span(Source("--set", ""), 0, 0)))
    source = Source("--set", text)
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        message = f"`--set` takes KEY=VALUE, not `{shortened(text)}`"
        raise Refusal(BAD_OVERRIDE(message, Span(source, 0, len(text)), help="such as `--set actor.parallel.tp=4`"))
    try:
        expression = parse_expression(source, len(key) + 1)
    except Refusal:
        expression = None
    span = Span(source, len(text) - len(value.lstrip()), len(text))
    return Setting(syntax.Name(key.strip(), Span(source, 0, len(key))), expression, span)


def find_target(spec: Spec, key: syntax.Name) -> Target:
    """The key of a block that a dotted name stands for. Raises `Refusal`."""
    first, *rest = _words(key)
    name = spec.name if first.name == "experiment" and first.name not in spec.declared and spec.name else first.name
    block = spec.blocks.get(name)
    if block is None and name in ("cluster", "health") and name not in spec.declared and not spec.has(name):
        block = syntax.Block(first, None, None, (), first.span)
    if block is None or not rest:
        raise _no_such_start(spec, first, key)
    written_keys = syntax.key_names(block) | {rest[0].name}
    schema = schema_of(block.keyword.name, block.kind and block.kind.name, written_keys)
    within: list[Header] = []
    while schema:
        word, *rest = rest
        owner = f"`{'.'.join([name, *(header.keyword.name for header in within)])}`"
        if (found := keys_of(schema).get(word.name)) is None:
            raise Refusal(unknown_key(word, schema, owner)[0])
        if found.form and len(rest) == found.open and all(inner.name.isidentifier() for inner in rest):
            headers = (*within, Header(word)) if found.open else tuple(within)
            return Target(name, headers, rest[0] if found.open else word, found.form)
        if not found.is_block:
            raise Refusal(BAD_OVERRIDE(f"`{word.name}` takes a value, and has no keys inside", key.span))
        if not found.schema or len(rest) <= found.open:
            inner = f"{'NAME.' * found.open}{next(iter(keys_of(found.schema)))}" if found.schema else "NAME"
            help = f"name one key inside it, such as `{word.name}.{inner}`"
            raise Refusal(BAD_OVERRIDE(f"`{word.name}` is a block", key.span, help=help))
        within.append(Header(word, rest.pop(0) if found.open else None))
        schema = found.schema
    raise Refusal


def _words(key: syntax.Name) -> list[syntax.Name]:
    words, at = [], key.span.start
    for word in key.name.split("."):
        at = max(key.span.source.text.find(word, at), at)
        words.append(syntax.Name(word, Span(key.span.source, at, at + len(word))))
        at += len(word)
    return words


def _no_such_start(spec: Spec, first: syntax.Name, key: syntax.Name) -> Refusal:
    params = list(spec.evaluator.params)
    if first.name in params:
        return Refusal(BAD_OVERRIDE(f"`{first.name}` is a parameter, and has no keys inside", key.span))
    if first.name == key.name and first.name in (*spec.blocks, "cluster", "health"):
        return Refusal(BAD_OVERRIDE(f"`{first.name}` is a block", key.span, help=f"name a key: `{first.name}.KEY`"))
    unreadable = first.name in spec.declared or (first.name in ("cluster", "health") and spec.has(first.name))
    if unreadable or not spec.names_known:
        return Refusal()
    last = key.name.rpartition(".")[2]
    noun, known = ("parameter", params) if first.name == key.name else ("declaration", list(spec.blocks))
    same_key = [dotted for name, block in spec.blocks.items() for dotted in _dotted_keys(name, block, last)]
    if ours := counterpart(last):
        help = f"the counterpart of `{last}` here is {ours}"
    elif meant := closest(first.name, known):
        help = f"did you mean `{meant}`?"
    elif same_key:
        help = f"did you mean {listing(same_key, 'or', most=4)}?"
    else:
        help = f"the spec has {listing(known)}" if known else "name a key with its block: `actor.parallel.tp`"
    return Refusal(BAD_OVERRIDE(f"there is no {noun} `{shortened(first.name)}`", first.span, help=help))


def _dotted_keys(name: str, block: syntax.Block, wanted: str) -> list[str]:
    schema = schema_of(block.keyword.name, block.kind and block.kind.name, syntax.key_names(block))
    keys = keys_of(schema) if schema else {}
    nested = [key.name for key in keys.values() if key.schema and not key.open and wanted in keys_of(key.schema)]
    return [f"{name}.{wanted}"] if wanted in keys else [f"{name}.{outer}.{wanted}" for outer in nested[:1]]


def parameter_value(setting: Setting, written: syntax.Expr | None) -> syntax.Expr:
    """A parameter that holds text takes its new text without quotes too."""
    if isinstance(written, syntax.Text) and _may_be_bare(setting) and not setting.span.text.startswith("["):
        return syntax.Text(setting.span.text, setting.span)
    return _expression(setting)


def key_value(spec: Spec, setting: Setting, form: Form) -> syntax.Expr:
    listed = isinstance(form, Many) and setting.span.text.startswith("[")
    if not form.takes_text or listed or not _may_be_bare(setting):
        return _expression(setting)
    bare = syntax.Text(setting.span.text, setting.span)
    if setting.expression is None:
        return bare
    try:
        value = spec.evaluate(setting.expression)
    except Refusal:
        return (
            setting.expression if isinstance(form, Constant) and isinstance(setting.expression, syntax.Name) else bare
        )
    is_constant = isinstance(form, Constant) and not isinstance(value, Word | Devices)
    return setting.expression if is_constant or isinstance(value, Quoted) else bare


def _may_be_bare(setting: Setting) -> bool:
    return setting.span.source.path is None and not setting.span.text.startswith(('"', "\u201c"))


def _expression(setting: Setting) -> syntax.Expr:
    return setting.expression or parse_expression(setting.span.source, setting.span.start)


def without_rival(block: syntax.Block, target: Target) -> syntax.Block:
    """Of two keys that exclude each other, one that is set from outside replaces the other in the file."""
    rivals = {name for pair in _RIVALS if target.key.name in pair and not target.within for name in pair}
    entries = (
        entry
        for entry in block.entries
        if not (isinstance(entry, syntax.Assign) and entry.name.name in rivals and entry.span.source.path)
    )
    return block._replace(entries=tuple(entries))


def with_entry(block: syntax.Block, within: tuple[Header, ...], entry: syntax.Assign) -> syntax.Block:
    """The block with `entry` in place of the key of its name, inside nested blocks that are added as needed."""
    if not within:
        others = (
            old for old in block.entries if not (isinstance(old, syntax.Assign) and old.name.name == entry.name.name)
        )
        return block._replace(entries=(*others, entry))
    inner = nested_block(block, within[0])
    changed = with_entry(inner or syntax.Block(*within[0], None, (), within[0].keyword.span), within[1:], entry)
    return block._replace(entries=(changed, *(old for old in block.entries if old is not inner)))


def nested_block(block: syntax.Block, header: Header) -> syntax.Block | None:
    wanted = [word and word.name for word in header]
    blocks = (entry for entry in block.entries if isinstance(entry, syntax.Block))
    return next((found for found in blocks if [found.keyword.name, found.name and found.name.name] == wanted), None)
