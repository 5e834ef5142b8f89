"""Every example that `distrl explain` and the docs show is compiled here."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from distrl.cli import manual
from distrl.cli.app import build_app
from distrl.cli.compile import check_files
from distrl.compiler.driver import compile_spec
from distrl.compiler.graph.signatures import FUNCTIONS, METHODS
from distrl.dsl.examples import EVERY_KEY, example_spec, key_example
from distrl.dsl.load import load, load_text
from distrl.dsl.parser import parse

DOCS = Path(__file__).parents[2] / "docs"
CHECKS = manual.all_checks()
BUILTINS = METHODS | FUNCTIONS
DECLARATIONS = """
experiment example { steps = 4 }
model tiny {
  tokenizer = "HuggingFaceTB/SmolLM2-135M"
  family = llama, layers = 2, hidden = 64, heads = 4, vocab = 49_152, context = 128
}
pool main { device = cpu }
data questions: prompts { path = "a.jsonl", batch = 8, max_tokens = 32 }
data chats: examples { path = "b.jsonl", batch = 8, max_tokens = 32 }
data choices: pairs { path = "c.jsonl", batch = 8, max_tokens = 32 }
role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-5 } }
role critic: critic { model = tiny, pool = main, optimizer { lr = 1e-5 } }
role anchor: reference { model = tiny, pool = main }
role rollout: generator { model = tiny, pool = main, max_new_tokens = 32 }
role judge: reward { rule = exact_match }
"""
VALUES = {
    "samples": "rollout.generate(questions, n = 4)",
    "reward": "judge.score(samples)",
    "kept": "informative(samples, reward)",
    "advantages": "gae(reward, critic.values(samples))",
}


def explain(*topic):
    return CliRunner().invoke(build_app(("explain",)), ["explain", *topic])


@pytest.mark.parametrize("code", CHECKS)
def test_a_checks_example_makes_the_mistake_and_mends_it(code, tmp_path):
    check = CHECKS[code]
    for name, content in check.files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def diagnostics(mended):
        text = example_spec(check, mended=mended)
        result = compile_spec(tmp_path / "spec.dsl", text=text, goal="plan" if code == "unusable-data" else "lint")
        found = check_files(result.spec, result.plan)[0] if result.plan else result.diagnostics
        return [(item.code, item.severity, item.message) for item in found]

    assert (code, check.severity) in [item[:2] for item in diagnostics(mended=False)]
    assert [item for item in diagnostics(mended=True) if item[0] == code or item[1] == "error"] == []


@pytest.mark.parametrize("name", BUILTINS)
def test_a_functions_example_compiles(name, tmp_path):
    example = BUILTINS[name].example
    earlier = list(VALUES)[: list(VALUES).index(first) if (first := example.split()[0]) in VALUES else None]
    statements = [*(f"{value} = {VALUES[value]}" for value in earlier), example]
    if ".sync(" in example:
        statements.insert(-1, "actor.train(samples, loss = ppo_clip(advantages))")
    (tmp_path / "mine.py").write_text(
        "def ranked(rewards, power): ...\ndef weighted(log_probs, advantages): ...\ndef whitened(reward): ...\n"
    )
    text = DECLARATIONS + "pipeline {\n" + "\n".join(statements) + "\n}"
    found = compile_spec(tmp_path / "spec.dsl", text=text, goal="lint").diagnostics
    assert [item.message for item in found if item.severity == "error"] == []


def test_every_key_has_a_description_and_a_valid_example():
    assert load(EVERY_KEY).diagnostics == []
    for path, schema, key in manual.all_keys():
        assert key.description, path
        example = key_example(schema, key.name)
        assert example, path
        # An example shows one key, without those that its block requires or the declarations that it names.
        assert {found.code for found in load_text(example).diagnostics} <= {"missing-key", "unknown-name"}, path


@pytest.mark.parametrize(
    ("topic", "shown"),
    [
        ("unknown-key", "- pool main { n_gpus_per_node = 8 }"),
        ("tp", "Tensor-parallel"),
        ("actor.optimizer.lr", "optimizer { lr = 1e-6 }"),
        ("model.top_k", "routed"),
        ("generator", "`max_new_tokens` (required)"),
        ("grpo", "grpo(rewards, std = true)"),
        ("rollout.sync", "lag"),
        ("updates", "mini-batches"),
        ("data.seed", "data order"),
        ("trainer.nnodes", "`nodes` in a pool"),
    ],
)
def test_explain(topic, shown):
    result = explain(topic)
    assert result.exit_code == 0
    assert shown in result.output


def test_explain_lists_its_topics_and_suggests_one():
    assert all(code in explain().output for code in CHECKS)
    result = explain("unkown-key")
    assert result.exit_code == 2
    assert "`unknown-key`" in result.output


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in manual.current_pages(DOCS).items() if path.read_text() != text]
    assert not stale, "run `python -m distrl.cli.manual docs`"


@pytest.mark.parametrize("page", ["language.md", "diagnostics.md"])
def test_the_hand_written_examples_parse(page):
    fences = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / page).read_text().partition(manual.MARKER)[0], re.M | re.S)
    assert {parse("", text, None).diagnostics for language, text in fences if not language} == {()}
