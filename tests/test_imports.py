"""Which libraries each folder may import. `.importlinter` has the rules between our own packages."""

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
    # The verl importer has an extra of its own.
    extra = ("tree_sitter", "tree_sitter_bash", "yaml")
    found = [it for it in imports(folder) if not (it[0].startswith("compiler/importers/") and within(it[1], *extra))]
    assert found
    assert [pair for pair in found if not within(pair[1], *ALLOWED[folder])] == []


DISTRIBUTIONS = {"PIL": "pillow", "megatron": "megatron_core", "pynvml": "nvidia_ml_py", "yaml": "pyyaml"}


@pytest.mark.parametrize("folder", ["dsl", "compiler", "runtime", "cli", "tests"])
def test_what_is_imported_is_declared(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    if folder != "tests":
        extras = {name: each for name, each in extras.items() if name not in ("dev", "peers")}
    required = [each for group in (project["dependencies"], *extras.values()) for each in group]
    declared = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in required} | {"distrl", "tests", "benchmarks"}
    declared.add("triton")  # it comes with CUDA builds of torch, at the version that each needs
    packages = {(path, name.partition(".")[0]) for path, name in imports(folder)}
    assert {(path, name) for path, name in packages if DISTRIBUTIONS.get(name, name) not in declared} == set()


def test_only_compat_imports_the_private_parts_of_ray():
    private = ("ray._private", "ray._raylet", "ray._common", "ray.core")
    users = {path for folder in ("runtime", "cli") for path, name in imports(folder) if within(name, *private)}
    assert users == {"runtime/workers/compat.py"}
