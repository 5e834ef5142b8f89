import asyncio
import json
import re
import shutil
from pathlib import Path

import pytest
from lsprotocol import types as lsp

from distrl.cli.language_server.completion import completions
from distrl.cli.language_server.hover import definition, hover
from distrl.dsl.load import load_text
from tests.support.editor import editor

ROOT = Path(__file__).parents[2]
SPEC, MODELS = ROOT / "specs/grpo_7b.dsl", ROOT / "specs/models.dsl"
TEXT = SPEC.read_text()


@pytest.fixture(scope="module")
def session():
    with asyncio.Runner() as runner:
        context = editor()
        client = runner.run(context.__aenter__())

        async def wait(request):
            return await asyncio.wait_for(request(), 60)

        yield client, lambda request: runner.run(wait(request))
        runner.run(context.__aexit__(None, None, None))


def test_diagnostics_follow_the_typing_and_a_quick_fix_mends_them(session):
    client, ask = session
    assert ask(lambda: client.edit(SPEC, TEXT)) == []
    broken = TEXT.replace("micro_batch", 'env { A = "\U0001f600" }, micro_bach')
    [found] = ask(lambda: client.edit(SPEC, broken))
    place = client.at(SPEC, "|micro_bach")
    assert (found.code, found.range.start) == ("unknown-key", place["position"])
    params = lsp.CodeActionParams(place["text_document"], found.range, lsp.CodeActionContext([found]))
    [action] = ask(lambda: client.text_document_code_action_async(params))
    assert list(action.edit.changes[SPEC.as_uri()]) == [lsp.TextEdit(found.range, "micro_batch")]


def test_remedies_follow_when_typing_pauses(session):
    client, ask = session
    first = ask(lambda: client.edit(SPEC, TEXT.replace("device = h100", "device = h100, memory = 24GiB")))[0]
    later = ask(lambda: client.diagnostics(SPEC, client.version))[0]
    assert "help:" not in first.message
    assert later.message.startswith(f"{first.message}\nhelp:")


def test_an_unsaved_import_counts(session):
    client, ask = session
    ask(lambda: client.edit(SPEC, TEXT))
    ask(lambda: client.edit(MODELS, MODELS.read_text().replace("layers = 28", "layers = 27")))
    found = ask(lambda: client.edit(SPEC, TEXT))[0]
    assert "27" in found.message
    assert MODELS.as_uri() in [related.location.uri for related in found.related_information]

    async def close():
        client.text_document_did_close(lsp.DidCloseTextDocumentParams(lsp.TextDocumentIdentifier(MODELS.as_uri())))
        return await client.diagnostics(SPEC)

    assert ask(close) == []


def test_an_unsaved_import_counts_in_a_folder_whose_name_a_uri_escapes(session, tmp_path):
    client, ask = session
    folder = tmp_path / "my spécs 100%"
    shutil.copytree(SPEC.parent, folder)
    spec, models = folder / SPEC.name, folder / MODELS.name
    ask(lambda: client.edit(models, MODELS.read_text().replace("qwen7b", "fresh")))
    assert ask(lambda: client.edit(spec, TEXT.replace("qwen7b", "fresh"))) == []


@pytest.mark.parametrize(
    ("typed", "offered", "withheld"),
    [
        ("|", "pool", "tp"),
        ("role r: |", "generator", "pairs"),
        ("role r: policy {\n  mi|", "micro_batch", "max_new_tokens"),
        ("role r: policy { model = qwen7b, parallel { tp = 2, | } }", "pp", "model"),
        ("role r: policy {\n  model = |\n}", "llama8b", "main"),
        ("role r: policy { offload = [optimizer, |", "activations", "weights"),
        ("pool p { device = h|", "h100", "nodes_per"),
        ("pipeline {\n  rollout.|", "generate", "train"),
        ("pipeline {\n  every 2 { gone = 1 }\n  kept = f(n = 1)\n  grpo(|", "kept", "gone"),
        ("pipeline { actor.train(a, |", "updates", "lag"),
        ("pipeline { kl(a, estimator = |", "k3", "grpo"),
        ("sweep { vary actor.parallel.|", "tp", "model"),
    ],
)
def test_completion_in_unfinished_text(session, typed, offered, withheld):
    client, ask = session
    ask(lambda: client.edit(SPEC, TEXT[: TEXT.index("pipeline")] + "# here\n" + typed.replace("|", "")))
    params = lsp.CompletionParams(**client.at(SPEC, "# here\n" + typed))
    labels = [item.label for item in ask(lambda: client.text_document_completion_async(params))]
    assert offered in labels
    assert withheld not in labels


@pytest.mark.parametrize(
    ("place", "shown"),
    [
        ("micro_|batch", "most rows in one pass"),
        ("role act|or", "dp 4, tp 2, pp 2 on `main[0:16]`"),
        ("|actor.train", "of 80.0 GiB"),
        ("score(sam|ples)", "samples, 2,048 rows in groups of 8"),
        ("gr|po(reward)", "group's mean"),
        ("actor.tr|ain", "mini-batches"),
        ("generate(tr|ain", "Rows in a step: 256"),
        ("nodes = no|des", "param nodes = 2"),
    ],
)
def test_hover(session, place, shown):
    client, ask = session
    ask(lambda: client.edit(SPEC, TEXT))
    assert (
        shown in ask(lambda: client.text_document_hover_async(lsp.HoverParams(**client.at(SPEC, place)))).contents.value
    )


@pytest.mark.parametrize(
    ("place", "file", "line"),
    [
        ("model = qwen|7b", "models.dsl", "model qwen7b {"),
        ("kl(ba|se)", "grpo_7b.dsl", "  base = "),
        ('import "mod|els', "models.dsl", "#"),
        ("py:first|_number", "rewards.py", "def first_number_matches"),
    ],
)
def test_go_to_definition(session, place, file, line):
    client, ask = session
    ask(lambda: client.edit(SPEC, TEXT))
    found = ask(lambda: client.text_document_definition_async(lsp.DefinitionParams(**client.at(SPEC, place))))
    assert found.uri == SPEC.with_name(file).as_uri()
    assert SPEC.with_name(file).read_text().split("\n")[found.range.start.line].startswith(line)


def test_formatting(session):
    client, ask = session
    params = lsp.DocumentFormattingParams(lsp.TextDocumentIdentifier(SPEC.as_uri()), lsp.FormattingOptions(2, True))
    ask(lambda: client.edit(SPEC, TEXT.replace(" = ", "=")))
    [edit] = ask(lambda: client.text_document_formatting_async(params))
    assert edit == lsp.TextEdit(lsp.Range(lsp.Position(0, 0), lsp.Position(TEXT.count("\n"), 0)), TEXT)
    ask(lambda: client.edit(SPEC, "pool p {"))
    assert not ask(lambda: client.text_document_formatting_async(params))


def test_every_stage_of_typing_a_spec_gets_answers():
    answers = 0
    for end in range(0, len(TEXT), 11):
        spec = load_text(TEXT[:end], path=SPEC)
        answers += any([list(completions(spec, end)), hover(spec, end), definition(spec, end)])
    assert answers > 50


def test_the_textmate_grammar_scopes_a_spec():
    rules = json.loads((ROOT / "editors/distrl.tmLanguage.json").read_text())["patterns"]

    def scopes(line):
        at, found = 0, {}
        patterns = [(re.compile(rule.get("match") or f"{rule['begin']}.*?(?:{rule['end']})"), rule) for rule in rules]
        while matches := [(match, rule) for pattern, rule in patterns if (match := pattern.search(line, at))]:
            match, rule = min(matches, key=lambda pair: pair[0].start())
            found |= {match[int(group)]: part["name"] for group, part in rule.get("captures", {"0": rule}).items()}
            at = match.end()
        return {text: scope.split(".")[0] for text, scope in found.items() if text and text != "="}

    assert scopes('role a100: policy { every = 80GiB, s = "#" } # x') == {
        "role": "storage",
        "a100": "entity",
        "policy": "support",
        "every": "variable",
        "80": "constant",
        "GiB": "keyword",
        "s": "variable",
        '"#"': "string",
        "# x": "comment",
    }
    assert scopes("every 10 { kl(h100) }") == {"every": "keyword", "10": "constant", "kl": "entity"}


def test_hover_outlasts_a_mistake_elsewhere():
    text = TEXT.replace("tp = 4", "tp = 3").replace("n = 8", "n = 1")
    spec = load_text(text, path=SPEC)
    assert "dp 4, tp 2, pp 2" in hover(spec, text.index("actor"))[0]
    assert "samples, 256 rows" in hover(spec, text.index("samples ="))[0]
