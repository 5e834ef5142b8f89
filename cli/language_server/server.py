"""The protocol: documents, positions and requests."""

import asyncio
from collections.abc import Iterable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types as lsp
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from distrl.cli.language_server.completion import completions
from distrl.cli.language_server.hover import definition, hover
from distrl.compiler.driver import compile_loaded
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Diagnostic, Edit
from distrl.dsl.formatter import formatted
from distrl.dsl.load import load_text, read_text
from distrl.dsl.parser import parse
from distrl.dsl.source import Source, Span
from distrl.dsl.spec import Spec

_QUIET_SECONDS = 0.002  # edits that queued up during one check are checked as one
_PAUSE_SECONDS = 0.4  # after which typing has paused
_SEVERITIES = {"error": lsp.DiagnosticSeverity.Error, "warning": lsp.DiagnosticSeverity.Warning}


class Analysis:
    """Searching for remedies and trying fixes can take many compilations, so it waits until someone may want them."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @cached_property
    def quick(self) -> list[Diagnostic]:
        return compile_loaded(self.spec, goal="lint", advise=False).diagnostics

    @cached_property
    def advised(self) -> list[Diagnostic]:
        return compile_loaded(self.spec, goal="lint").diagnostics if self.quick else []


class SpecServer(LanguageServer):
    def __init__(self) -> None:
        super().__init__("distrl", version("distrl"), text_document_sync_kind=lsp.TextDocumentSyncKind.Full)
        self.analyses: dict[str, Analysis] = {}
        self._unpublished: set[str] = set()

    def analysis(self, uri: str) -> Analysis:
        if uri not in self.analyses:
            spec = load_text(self.workspace.get_text_document(uri).source, (), _path(uri), self._read)
            self.analyses[uri] = Analysis(spec)
        return self.analyses[uri]

    def _read(self, path: Path) -> str:
        uri = self._open_uri(path)
        return self.workspace.get_text_document(uri).source if uri else read_text(path)

    def _open_uri(self, path: Path | None) -> str | None:
        return next(
            (document.uri for document in self.workspace.text_documents.values() if _path(document.uri) == path), None
        )

    def invalidate(self, changed: str | None) -> None:
        """Checks a document again, and those that import it; with None, all of them."""
        for uri in (document.uri for document in self.workspace.text_documents.values()):
            known = self.analyses.get(uri)
            reads = known and changed and any(source.path == _path(changed) for source in known.spec.files)
            if changed is None or reads or not (known and known.spec.names_known):
                self.analyses.pop(uri, None)
                self._unpublished.add(uri)
        asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._publish)

    def _publish(self) -> None:
        pending, self._unpublished = self._unpublished, set()
        for uri in [found.uri for found in self.workspace.text_documents.values() if found.uri in pending]:
            analysis = self.analysis(uri)
            self._send(uri, analysis.spec, analysis.quick)
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._publish_advice, uri, analysis)

    def _publish_advice(self, uri: str, analysis: Analysis) -> None:
        still_current = self.analyses.get(uri) is analysis
        if still_current and [found._replace(fix=None) for found in analysis.advised] != analysis.quick:
            self._send(uri, analysis.spec, analysis.advised)

    def _send(self, uri: str, spec: Spec, diagnostics: list[Diagnostic]) -> None:
        converted = [self.diagnostic(spec, diagnostic) for diagnostic in diagnostics]
        version = self.workspace.get_text_document(uri).version
        self.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, converted, version))

    def diagnostic(self, spec: Spec, diagnostic: Diagnostic) -> lsp.Diagnostic:
        place = _place_in_document(spec, diagnostic)
        help = [f"help: {diagnostic.help}"] if diagnostic.help else []
        return lsp.Diagnostic(
            range=self.range(place),
            message="\n".join([diagnostic.message, *(f"note: {note}" for note in diagnostic.notes), *help]),
            severity=_SEVERITIES[diagnostic.severity],
            code=diagnostic.code,
            source="distrl",
            related_information=[
                lsp.DiagnosticRelatedInformation(self.location(span), text or "here")
                for span, text in diagnostic.labels
                if span != place
            ],
        )

    def offset(self, source: Source, position: lsp.Position) -> int:
        if position.line >= len(source.line_starts):
            return len(source.text)
        line = source.line(position.line + 1)
        column = units = 0
        while column < len(line) and units < position.character:
            units += self.workspace.position_codec.client_num_units(line[column])
            column += 1
        return source.line_starts[position.line] + column

    def range(self, span: Span) -> lsp.Range:
        def position(offset: int) -> lsp.Position:
            line = span.source.position(offset)[0] - 1
            before = span.source.text[span.source.line_starts[line] : offset]
            return lsp.Position(line, self.workspace.position_codec.client_num_units(before))

        return lsp.Range(position(span.start), position(span.end))

    def location(self, span: Span) -> lsp.Location:
        uri = self._open_uri(span.source.path) or Path(span.source.name).absolute().as_uri()
        return lsp.Location(uri, self.range(span))

    def workspace_edit(self, edits: Iterable[Edit]) -> lsp.WorkspaceEdit:
        changes: dict[str, list[lsp.TextEdit]] = {}
        for span, text in edits:
            changes.setdefault(self.location(span).uri, []).append(lsp.TextEdit(self.range(span), text))
        return lsp.WorkspaceEdit(changes=changes)


def _path(uri: str) -> Path:
    """A document that was never saved has a URI of another scheme, and stands in the current folder."""
    return Path((to_fs_path(uri) if uri.startswith("file:") else None) or uri.replace("/", "_"))


def _place_in_document(spec: Spec, diagnostic: Diagnostic) -> Span:
    """A mistake that lies wholly in an import is shown on the import."""
    own = [span for span, _ in diagnostic.labels if span.source is spec.source]
    imports = [found for found in spec.files[spec.source] if isinstance(found, syntax.Import)]
    direct = [found for found in imports if Path(found.path.value).name == Path(diagnostic.span.source.name).name]
    return next(iter([*own, *(found.span for found in (*direct, *imports))]), Span(spec.source, 0, 0))


server = SpecServer()


@server.feature(lsp.TEXT_DOCUMENT_DID_OPEN)
def did_open(params: lsp.DidOpenTextDocumentParams) -> None:
    server.invalidate(params.text_document.uri)


@server.feature(lsp.TEXT_DOCUMENT_DID_CHANGE)
def did_change(params: lsp.DidChangeTextDocumentParams) -> None:
    server.invalidate(params.text_document.uri)


@server.feature(lsp.TEXT_DOCUMENT_DID_SAVE)
def did_save(_: lsp.DidSaveTextDocumentParams) -> None:
    server.invalidate(None)


@server.feature(lsp.TEXT_DOCUMENT_DID_CLOSE)
def did_close(params: lsp.DidCloseTextDocumentParams) -> None:
    server.analyses.pop(params.text_document.uri, None)
    server.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(params.text_document.uri, []))
    server.invalidate(params.text_document.uri)


@server.feature(lsp.TEXT_DOCUMENT_COMPLETION, lsp.CompletionOptions(trigger_characters=["."]))
def complete(params: lsp.CompletionParams) -> list[lsp.CompletionItem]:
    spec = server.analysis(params.text_document.uri).spec
    return list(completions(spec, server.offset(spec.source, params.position)))


@server.feature(lsp.TEXT_DOCUMENT_HOVER)
def describe(params: lsp.HoverParams) -> lsp.Hover | None:
    spec = server.analysis(params.text_document.uri).spec
    found = hover(spec, server.offset(spec.source, params.position))
    return lsp.Hover(lsp.MarkupContent(lsp.MarkupKind.Markdown, found[0]), server.range(found[1])) if found else None


@server.feature(lsp.TEXT_DOCUMENT_DEFINITION)
def go_to_definition(params: lsp.DefinitionParams) -> lsp.Location | None:
    spec = server.analysis(params.text_document.uri).spec
    span = definition(spec, server.offset(spec.source, params.position))
    return server.location(span) if span else None


@server.feature(lsp.TEXT_DOCUMENT_CODE_ACTION, lsp.CodeActionOptions(code_action_kinds=[lsp.CodeActionKind.QuickFix]))
def quick_fixes(params: lsp.CodeActionParams) -> list[lsp.CodeAction]:
    analysis = server.analysis(params.text_document.uri)
    actions = []
    # Some editors ask by themselves after every keystroke.
    automatic = params.context.trigger_kind == lsp.CodeActionTriggerKind.Automatic
    for diagnostic in analysis.advised if params.context.diagnostics or not automatic else ():
        shown = server.diagnostic(analysis.spec, diagnostic)
        in_range = shown.range.start.line <= params.range.end.line and params.range.start.line <= shown.range.end.line
        if diagnostic.fix and in_range:
            title, edits = diagnostic.fix
            edit = server.workspace_edit(edits)
            actions.append(lsp.CodeAction(title, lsp.CodeActionKind.QuickFix, [shown], is_preferred=True, edit=edit))
    return actions


@server.feature(lsp.TEXT_DOCUMENT_FORMATTING)
def format_document(params: lsp.DocumentFormattingParams) -> list[lsp.TextEdit]:
    path = _path(params.text_document.uri)
    source, _, problems = parse(str(path), server.workspace.get_text_document(params.text_document.uri).source, path)
    if problems or (text := formatted(source)) == source.text:
        return []
    return [lsp.TextEdit(server.range(Span(source, 0, len(source.text))), text)]
