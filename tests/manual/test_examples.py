"""Every spec in the manual compiles, every command parses, and every Python example is valid."""

import ast
import re
import shlex
import subprocess
from textwrap import dedent

import pytest
import typer
from typer.testing import CliRunner

from distrl.cli.app import COMMANDS, build_app
from distrl.compiler.driver import compile_spec
from tests.manual.fragments import whole_spec
from tests.manual.pages import DOCS, ROOT, all_blocks, blocks_of, replaced
from tests.manual.reader import missing_lines
from tests.support.runs import SPECS

CLI = typer.main.get_command(build_app())
PYTHON = all_blocks("python")
# What a page shows on purpose.
MISTAKES = {"gpu.dsl": ["out-of-memory"]}


def write_python(page, text, folder):
    """Each file that the spec names holds the page's Python, after that of all examples with the file's name."""
    code = "\n".join(dedent(block.text) for block in blocks_of(page) if block.language == "python")
    for file in set(re.findall(r'"(\w+\.py):', text)):
        examples = [path.read_text() for path in [*SPECS.rglob(file), *folder.glob(f"starter/{file}")]]
        examples += [block.text for block in PYTHON if block.title == file]
        (folder / file).write_text("\n".join([*examples, code]))


@pytest.fixture
def starter(tmp_path):
    assert CliRunner().invoke(build_app(("init",)), ["init", str(tmp_path / "starter")]).exit_code == 0
    return tmp_path / "starter"


@pytest.mark.parametrize("block", all_blocks("dsl"), ids=str)
def test_a_spec_compiles(block, starter, tmp_path):
    shown = block.text
    if block.note.startswith("replaces in "):
        shown = replaced(next(it for it in blocks_of(block.page) if it.title == block.note.split()[-1]).text, shown)
    text = whole_spec(shown)
    write_python(block.page, text, tmp_path)
    (tmp_path / "models.dsl").write_text("")
    (tmp_path / "short.jinja").write_text("{{ messages }}{{ enable_thinking }}")
    found = compile_spec(tmp_path / "spec.dsl", text=text, goal="lint").diagnostics
    # A whole file must be free of warnings too. A fragment may get some for what was put around it.
    problems = [it for it in found if block.title or it.severity == "error"]
    assert [it.code for it in problems] == MISTAKES.get(block.title, []), ([it.message for it in problems], text)


def distrl_commands(block):
    for line in block.text.replace("\\\n", " ").splitlines():
        words = shlex.split(line.removeprefix("$ "), comments=True) if re.search(r"\bdistrl\b", line) else []
        if "distrl" in words and (block.language == "sh" or line.startswith("$ ")):
            yield words[words.index("distrl") + 1 :]


@pytest.mark.parametrize("block", all_blocks("sh", "console"), ids=str)
def test_a_command_parses(block):
    if block.language == "sh":
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    for words in distrl_commands(block):
        command = CLI
        while words and hasattr(command, "commands") and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        if words != ["--version"]:
            command.make_context("distrl", list(words)).close()
        assert all((ROOT / word).exists() for word in words if word.startswith("specs/"))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"^(?:\$ )?make ([\w-]+)", block.text, re.M)) <= set(targets)


@pytest.mark.parametrize("block", PYTHON, ids=str)
def test_a_python_example_parses(block):
    ast.parse(dedent(block.text))


def test_the_tutorial_shows_the_spec_that_init_writes(starter):
    def code(text):
        return re.sub(r"#.*", "", text).split()

    shown = "".join(block.text for block in blocks_of(DOCS / "tutorial.md") if block.language == "dsl")
    assert code(shown) == code((starter / "spec.dsl").read_text())


def test_the_list_of_commands_is_whole():
    assert sorted(re.findall(r"^\| \[`distrl (\w+)`", (DOCS / "commands.md").read_text(), re.M)) == sorted(COMMANDS)


def test_output_is_compared_but_for_a_steps_numbers():
    printed = "step  1/20  reward 0.500  loss 0.100  99 tok/s  9s left\n  peak   15.1 GiB\n"
    assert (
        missing_lines("step  1/20  reward 0.062  loss -0.113  208 tok/s  51s left\n...\npeak 15.1 GiB", printed) == []
    )
    wrong = ["step 2/20  reward 0.500  loss 0.100", "peak 15.2 GiB"]
    assert missing_lines("\n".join(wrong), printed) == wrong
