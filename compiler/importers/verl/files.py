"""Reads a script, and the files that it names."""

from pathlib import Path
from typing import Any

from distrl.compiler.importers.verl.errors import RecipeError

LARGEST_FILE = 256 * 1024


def read_text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise RecipeError("it is not a file")
        if path.stat().st_size > LARGEST_FILE:
            raise RecipeError(f"it is larger than {LARGEST_FILE // 1024} KiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise RecipeError(f"it cannot be read: {error.strerror}") from None
    except ValueError:
        raise RecipeError("it is not UTF-8 text") from None


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise RecipeError(f"it is not YAML{f', near line {mark.line + 1}' if mark else ''}") from None
    if not isinstance(content, dict):
        raise RecipeError("it holds no mapping")
    return content
