"""distrl as users install it, outside the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.runs import ROOT, SPECS
from tests.test_learning import assert_learned_sums

FOLDERS = ("dsl", "compiler", "runtime", "cli")


def call(*command, cwd=None, check=True):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


def install(folder, requirement):
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    call(*pip, "install", "--constraint", ROOT / "constraints.txt", requirement)
    return folder / "bin/distrl"


@pytest.mark.slow
def test_the_wheel_holds_every_source_file(source, wheel):
    files = [path for folder in FOLDERS for path in (source / folder).rglob("*") if path.is_file()]
    assert any(path.suffix == ".lark" for path in files)
    assert {f"distrl/{path.relative_to(source)}" for path in files} <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.slow
def test_the_default_install_lints_and_compiles_and_says_how_to_run(wheel, tmp_path):
    distrl = install(tmp_path / "venv", wheel)
    assert not [it for it in (tmp_path / "venv").glob("lib/*/site-packages/*") if it.name in ("torch", "ray")]
    assert "import" in call(distrl, "--help").stdout
    later_stages = {SPECS / "stages/dpo.dsl", SPECS / "stages/grpo.dsl"}  # their models are runs yet to be done
    call(distrl, "lint", "--strict", *set(SPECS.rglob("*.dsl")) - later_stages)
    assert "do that run first" in call(distrl, "lint", *later_stages).stdout
    assert json.loads(call(distrl, "compile", "--json", SPECS / "sums.dsl").stdout)["roles"]["actor"]["parameters"]
    assert "config.json" in call(distrl, "explain", "unknown-shape").stdout
    call(distrl, "init", tmp_path / "first")
    call(distrl, "fmt", tmp_path / "first")
    (tmp_path / "run.sh").write_text("python -m verl.trainer.main_ppo")
    assert "[verl]" in call(distrl, "import", "verl", tmp_path / "run.sh", check=False).stderr
    refused = call(distrl, "run", SPECS / "sums.dsl", cwd=tmp_path, check=False)
    assert refused.returncode == 1
    assert 'pip install ".[run]"' in refused.stderr


@pytest.mark.parametrize("command", ["lint", "compile"])
def test_checking_a_spec_imports_neither_torch_nor_ray(command):
    log = call(
        sys.executable, "-X", "importtime", "-c", "from distrl.cli.app import main; main()", command, SPECS / "sums.dsl"
    )
    imported = {line.rpartition("|")[2].strip() for line in log.stderr.splitlines()}
    assert "lark" in imported
    assert not imported & {"torch", "ray"}


def test_vllms_worker_imports_no_megatron():
    program = "import sys, distrl.runtime.roles.vllm_generator; print('megatron' in sys.modules)"
    assert call(sys.executable, "-c", program).stdout.split() == ["False"]


@pytest.mark.long
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_from_an_install(source, wheel, tmp_path, origin):
    url = wheel.as_uri()
    if origin == "git":
        call("git", "init", source)
        call("git", "add", *FOLDERS, "pyproject.toml", "setup.py", "README.md", cwd=source)
        call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Add", cwd=source)
        url = f"git+file://localhost{source}"  # older pips insist on a host
    distrl = install(tmp_path / "venv", f"distrl[run] @ {url}")
    call(distrl, "run", shutil.copytree(SPECS, tmp_path / "specs") / "sums.dsl", cwd=tmp_path)
    assert_learned_sums(tmp_path / "runs/sums")
