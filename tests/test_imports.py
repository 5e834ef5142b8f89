"""Which folder may import what."""

import ast
import re
import sys
import tomllib

import pytest

from tests.support.runs import ROOT

ALLOWED = {
    "dsl": ("distrl.dsl", "lark", "pydantic", "pydantic_core"),
    "compiler": ("distrl.dsl", "distrl.compiler", "pydantic", "pydantic_core"),
}


def imports(folder):
    for path in sorted((ROOT / folder).rglob("*.py")):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            for name in names:
                if name.partition(".")[0] not in sys.stdlib_module_names:
                    yield path.relative_to(ROOT).as_posix(), name


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("folder", ALLOWED)
def test_the_language_and_the_compiler_stay_light(folder):
    found = list(imports(folder))
    assert found
    assert [pair for pair in found if not within(pair[1], *ALLOWED[folder])] == []


def test_the_runtime_knows_the_plan_alone():
    ours = [pair for pair in imports("runtime") if within(pair[1], "distrl", "rich", "typer")]
    assert [pair for pair in ours if not within(pair[1], "distrl.runtime", "distrl.compiler.plan")] == []


def test_only_the_engine_imports_megatron():
    users = {path for folder in ("runtime", "cli") for path, name in imports(folder) if within(name, "megatron")}
    assert users
    assert all(path.startswith("runtime/engine/") for path in users)


def test_only_its_own_package_imports_vllm():
    users = {path for folder in ("runtime", "cli") for path, name in imports(folder) if within(name, "vllm")}
    assert users
    assert all(path.startswith("runtime/generation/vllm/") for path in users)


def test_weights_know_no_engine():
    engines = [f"distrl.runtime.{name}" for name in ("engine", "generation", "edge")]
    assert [pair for pair in imports("runtime/weights") if within(pair[1], *engines)] == []


def test_only_the_worker_layer_imports_ray():
    users = {path for folder in ("runtime", "cli") for path, name in imports(folder) if within(name, "ray")}
    assert users
    assert all(path.startswith("runtime/workers/") for path in users)


def test_pools_and_batches_know_nothing_of_language_models():
    models = [f"distrl.runtime.{name}" for name in ("engine", "roles", "algorithms", "data", "executor", "sequences")]
    found = [*imports("runtime/workers"), *imports("runtime/batch")]
    assert [pair for pair in found if within(pair[1], *models, "transformers")] == []


def test_the_graph_knows_nothing_of_its_lowering():
    assert [pair for pair in imports("compiler/graph") if within(pair[1], "distrl.compiler.lower")] == []


DISTRIBUTIONS = {"PIL": "pillow", "megatron": "megatron_core", "pynvml": "nvidia_ml_py", "yaml": "pyyaml"}


@pytest.mark.parametrize("folder", ["dsl", "compiler", "runtime", "cli", "tests"])
def test_what_is_imported_is_declared(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    if folder != "tests":
        extras = {name: each for name, each in extras.items() if name not in ("dev", "peers")}
    required = [each for group in (project["dependencies"], *extras.values()) for each in group]
    declared = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in required} | {"distrl", "tests", "benchmarks"}
    packages = {(path, name.partition(".")[0]) for path, name in imports(folder)}
    assert {(path, name) for path, name in packages if DISTRIBUTIONS.get(name, name) not in declared} == set()


def test_only_compat_imports_the_private_parts_of_ray():
    private = ("ray._private", "ray._raylet", "ray._common", "ray.core")
    users = {path for folder in ("runtime", "cli") for path, name in imports(folder) if within(name, *private)}
    assert users == {"runtime/workers/compat.py"}
