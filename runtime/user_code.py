"""Loads the Python files that a spec names, and shows their failures as the user's own."""

import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from distrl.compiler.plan.roles import Symbol
from distrl.runtime.errors import InputError

_OUR_FOLDER = str(Path(__file__).parent)
_PYTHONS_FOLDER = str(Path(inspect.__file__).parent)
_depth = 0


def load_symbol(symbol: Symbol) -> Any:
    module = _load_module(symbol.file)
    if not hasattr(module, symbol.name):
        raise InputError(f"{symbol.file} does not define `{symbol.name}`")
    return getattr(module, symbol.name)


def call_symbol(symbol: Symbol, /, *args: Any, **kwargs: Any) -> Any:
    function = load_symbol(symbol)
    try:
        with _running():
            return function(*args, **kwargs)
    except Exception as error:
        raise InputError(f"`{symbol.name}` failed:\n{user_traceback(error)}") from None


def is_running() -> bool:
    """Whether this process is inside a user's function, or the import of a user's file."""
    return _depth > 0


def parameters_of(symbol: Symbol | None) -> frozenset[str]:
    return frozenset(inspect.signature(load_symbol(symbol)).parameters if symbol else ())


def is_users(file: str) -> bool:
    """Whether a frame is neither ours nor of Python's own library."""
    is_pythons = file.startswith((_PYTHONS_FOLDER, "<frozen")) and "site-packages" not in file
    return not is_pythons and not file.startswith(_OUR_FOLDER)


def user_traceback(error: BaseException) -> str:
    """The error's traceback, from the first frame that is not ours."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((_OUR_FOLDER, "<frozen")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


@contextmanager
def _running() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


@cache
def _load_module(file: str) -> ModuleType:
    path = Path(file)
    # The name is unique to the path, so that a file called `random.py` hides nothing.
    name = f"distrl_user_{path.stem}_{hashlib.sha256(file.encode()).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise InputError(f"{file} is not a Python file on this node")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours
    try:
        with _running():
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} failed while it was imported:\n{user_traceback(error)}") from None
    return module
