"""Finds the secrets that a spec writes out, and takes them out of its diagnostics."""

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import pairwise

from distrl.compiler.plan.secret_patterns import masked, may_be_secret_name, secrets_in
from distrl.dsl import limits
from distrl.dsl.diagnostic import Diagnostic, Label
from distrl.dsl.source import Source
from distrl.dsl.spec import Spec
from distrl.dsl.tokens import CURLY_QUOTES, tokenize

_QUOTES = f"\"'{CURLY_QUOTES}"


def written_secrets(sources: Iterable[Source], settings: Iterable[str] = ()) -> set[str]:
    """By tokens, so that a block with a syntax error gives up its secrets too."""
    given = [pair for source in sources for pair in _assignments(source)]
    for setting in settings:
        key, _, value = setting.partition("=")
        given += [(key.strip().rpartition(".")[2], value.strip().strip(_QUOTES))]
        given += _assignments(Source("--set", setting)) if value.lstrip().startswith("[") else ()
    values: dict[str, set[str]] = {}
    for name, value in given:
        values.setdefault(name, set()).add(value)
    found = {secret for name, value in set(given) if value not in values for secret in secrets_in(value, name)}
    for name in (name for name in values if may_be_secret_name(name)):
        # A value that names a parameter stands for that parameter's values.
        reached, pending = set[str](), [name]
        while pending:
            fresh = values.get(pending.pop(), set()) - reached
            reached |= fresh
            pending += fresh
        found.update(secret for value in reached if value not in values for secret in secrets_in(value, name))
    return found


def secrets_of(spec: Spec) -> set[str]:
    return written_secrets(spec.files, (setting for setting in spec.settings if isinstance(setting, str)))


def without_secrets(diagnostics: Iterable[Diagnostic], secrets: Collection[str]) -> list[Diagnostic]:
    def text(words: str) -> str:
        return masked(words, secrets)

    @cache
    def source(real: Source) -> Source:
        shown = text(real.text) if len(real.text) <= limits.FILE_CHARACTERS else real.text
        return real if shown == real.text else Source(real.name, shown, real.path)

    def label(real: Label) -> Label:
        return Label(real.span._replace(source=source(real.span.source)), text(real.text))

    def diagnostic(real: Diagnostic) -> Diagnostic:
        fix_texts = [real.fix.title, *(edit.text for edit in real.fix.edits)] if real.fix else []
        return real._replace(
            message=text(real.message),
            labels=tuple(map(label, real.labels)),
            notes=tuple(map(text, real.notes)),
            help=real.help and text(real.help),
            fix=real.fix if all(text(words) == words for words in fix_texts) else None,
        )

    return [diagnostic(each) for each in diagnostics]


def _assignments(source: Source) -> Iterator[tuple[str, str]]:
    """Each name before `=`, `:` or a sweep's `in`, with each word, number and text of its value."""
    tokens = tokenize(source) if len(source.text) <= limits.FILE_CHARACTERS else []
    name, depth = "", 0
    for before, token in pairwise(tokens):
        if token.text in ("=", ":") and before.type in ("NAME", "TEXT"):
            name, depth = before.text.strip(_QUOTES), 0
        elif token.text == "in" and before.type == "NAME":
            name, depth = before.text, 0
        elif token.text in ("[", "]"):
            depth += 1 if token.text == "[" else -1
        elif token.type in ("_NL", "_COMMA", "_LBRACE", "RBRACE", "LPAR", "RPAR") and depth <= 0:
            name = ""
        elif name and token.type in ("NAME", "NUMBER", "TEXT", "STRAY"):
            yield name, token.text.strip(_QUOTES)
