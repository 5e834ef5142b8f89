"""The last pass over diagnostics: `allow` comments, a stable order, and a trial of each fix."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from distrl.dsl import limits, syntax
from distrl.dsl.checks import BAD_ALLOW
from distrl.dsl.diagnostic import CHECKS, Diagnostic
from distrl.dsl.edit import apply_edits
from distrl.dsl.load import reload
from distrl.dsl.source import Source, Span
from distrl.dsl.spec import Spec
from distrl.dsl.tokens import tokenize
from distrl.dsl.wording import closest

_DIRECTIVE = re.compile(r"#\s*distrl:\s*allow(-file)?\b([^#(]*)")
# Each fix costs a compilation, so only so many are tried, over only so much text.
_TRIED_FIXES = 10
_TRIED_CHARACTERS = 200_000


class _Allowance(NamedTuple):
    code: str
    comment: Span
    lines: range | None  # None is the whole spec

    def covers(self, diagnostic: Diagnostic) -> bool:
        if diagnostic.severity != "warning":
            return False
        spans = (label.span for label in diagnostic.labels if label.span.source is self.comment.source)
        return self.lines is None or any(span.line in self.lines for span in spans)


def reviewed(
    spec: Spec, diagnostics: Iterable[Diagnostic], check: Callable[[Spec], Iterable[Diagnostic]]
) -> list[Diagnostic]:
    """`check` gives all of a spec's diagnostics, as they are before this review."""
    found = list(diagnostics)
    allowances = [allowance for source in spec.files for allowance in _allowances(spec, source)]
    unique = {(item.code, item.message, item.span): item for item in (*found, *_misspelt(allowances))}
    by_code: dict[str, list[_Allowance]] = {}
    for allowance in allowances:
        by_code.setdefault(allowance.code, []).append(allowance)
    kept = [item for item in unique.values() if not any(each.covers(item) for each in by_code.get(item.code, ()))]
    left_out = len(kept) - limits.DIAGNOSTICS
    kept = sorted(kept, key=lambda item: item.severity != "error")[: limits.DIAGNOSTICS]
    order = {source: index for index, source in enumerate(spec.files)}
    kept.sort(key=lambda item: (order.get(item.span.source, -1), item.span.start))
    if left_out > 0:
        note = f"only the first {limits.DIAGNOSTICS} diagnostics are shown"
        kept[-1] = kept[-1]._replace(notes=(*kept[-1].notes, note))
    trials = min(_TRIED_FIXES, _TRIED_CHARACTERS // (1 + sum(len(source.text) for source in spec.files)))
    with_fixes = [index for index, item in enumerate(kept) if item.fix]
    for tried, index in enumerate(with_fixes):
        if left_out > 0 or tried >= trials or not _mends(spec, kept[index], found, check):
            kept[index] = kept[index]._replace(fix=None)
    return kept


def _mends(
    spec: Spec, diagnostic: Diagnostic, before: list[Diagnostic], check: Callable[[Spec], Iterable[Diagnostic]]
) -> bool:
    """Whether the fix removes its diagnostic and brings no new error."""
    edits = diagnostic.fix.edits if diagnostic.fix else ()
    if not edits or any(edit.span.source not in spec.files for edit in edits):
        return False
    changed = apply_edits(edits)
    after = list(check(reload(spec, spec.settings, changed)))
    counts_before, counts_after = (Counter(item.code for item in items) for items in (before, after))
    if counts_after[diagnostic.code] >= counts_before[diagnostic.code]:
        return False
    new_errors = [
        item for item in after if item.severity == "error" and counts_after[item.code] > counts_before[item.code]
    ]
    if spec.ok:
        return not new_errors
    # Mending an unreadable block uncovers its other mistakes. Only those at the edit itself are the fix's fault.
    edited = {(edit.span.source.name, edit.span.line) for edit in edits}
    return not any((item.span.source.name, item.span.line) in edited for item in new_errors)


def _allowances(spec: Spec, source: Source) -> Iterator[_Allowance]:
    if "distrl:" not in source.text:
        return
    tokens = tokenize(source)
    ends = _last_lines(spec, source)
    next_code = 0  # the line of the nearest code below
    for index in reversed(range(len(tokens))):
        token = tokens[index]
        if token.type not in ("COMMENT", "_NL"):
            next_code = token.span.line
        elif directive := _DIRECTIVE.search(token.text):
            first = next_code if index == 0 or tokens[index - 1].type == "_NL" else token.span.line
            lines = None if directive[1] else range(first, ends.get(first, first) + 1)
            for code in directive[2].replace(",", " ").split() or [""]:
                yield _Allowance(code, token.span, lines)


def _last_lines(spec: Spec, source: Source) -> dict[int, int]:
    """For each line, the last line of what starts on it."""
    ends: dict[int, int] = {}
    for node in (node for declaration in spec.files[source] for node in syntax.walk(declaration)):
        body = node.body if isinstance(node, syntax.Every | syntax.When | syntax.Evaluate) else ()
        last = body[-1] if body else node
        ends[node.span.line] = max(ends.get(node.span.line, 0), source.position(last.span.end)[0])
    return ends


def _misspelt(allowances: list[_Allowance]) -> Iterator[Diagnostic]:
    warnings = [code for code, check in CHECKS.items() if check.severity == "warning"]
    for code, comment, _ in allowances:
        if code in warnings:
            continue
        if code in CHECKS:
            yield BAD_ALLOW(f"`{code}` is an error, and cannot be silenced", comment)
        else:
            meant = closest(code, warnings)
            help = f"did you mean `{meant}`?" if meant else "write the warning's code; a reason may follow in ( )"
            yield BAD_ALLOW(
                f"no warning has the code `{code}`" if code else "`allow` names no code", comment, help=help
            )
