"""Carries the user's Python files to nodes that lack them, or that hold another version."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from distrl.compiler.plan.roles import Symbol
from distrl.runtime.errors import InputError
from distrl.runtime.files import write_atomically

# A file and the neighbours that it imports, by their paths on the driver.
Bundle = dict[str, bytes]

_local_paths: dict[str, str] = {}


def read_bundles(files: Iterable[str | Path]) -> dict[str, Bundle]:
    return {str(path): _read_bundle(path) for path in (Path(file).absolute() for file in files)}


def install(bundles: Mapping[str, Bundle], folder: Path) -> None:
    """Runs in a worker. Copies go under `folder`, and files that the node already has stay where they are."""
    for file, bundle in bundles.items():
        if all(_holds(Path(path), content) for path, content in bundle.items()):
            _local_paths[file] = file
        else:
            copy = folder / hashlib.sha256(repr(bundle).encode()).hexdigest()[:16]
            for path, content in bundle.items():
                _write(copy / Path(path).relative_to(Path(file).parent), content)
            _local_paths[file] = str(copy / Path(file).name)
        # A pickled class names its module, which must then be importable.
        if (parent := str(Path(_local_paths[file]).parent)) not in sys.path:
            sys.path.append(parent)


def local_path(file: str) -> str:
    """Where this process finds a file that the driver knows by that path."""
    return _local_paths.get(file, file)


def local_symbol(symbol: Symbol) -> Symbol:
    return replace(symbol, file=local_path(symbol.file))


def _read_bundle(file: Path) -> Bundle:
    bundle: Bundle = {}
    waiting = [file]
    while waiting:
        path = waiting.pop()
        if str(path) in bundle:
            continue
        try:
            source = bundle[str(path)] = path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        for name in _imported_names(source):
            waiting += [*file.parent.glob(f"{name}.py"), *sorted(file.parent.glob(f"{name}/**/*.py"))]
    return bundle


def _imported_names(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # the worker that imports it shows the error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)  # the node's other workers write the same file
