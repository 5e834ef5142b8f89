"""What the installed transformers knows, read from its source files: importing it would take seconds."""

import ast
import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def is_installed() -> bool:
    return bool(_table("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"))


def is_causal_lm(model_type: str) -> bool:
    return model_type in _table("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")


def is_vision_wrapper(model_type: str) -> bool:
    return model_type in _table("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")


@cache
def defaults_of(model_type: str) -> dict[str, Any]:
    """The constants in the body of its configuration class, which stand where config.json is silent."""
    module = _table("SPECIAL_MODEL_TYPE_TO_MODULE_NAME").get(model_type, model_type.replace("-", "_"))
    text = _source(f"{module}/configuration_{module}.py") if module.isidentifier() else ""
    classes = (_constants(node) for node in ast.parse(text).body if isinstance(node, ast.ClassDef))
    return next((each for each in classes if each.get("model_type") == model_type), {})


def _constants(definition: ast.ClassDef) -> dict[str, Any]:
    found = {}
    for node in definition.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            with suppress(ValueError, TypeError):
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                found[ast.unparse(target)] = ast.literal_eval(node.value)
    return found


@cache
def _table(name: str) -> dict[str, str]:
    for file in ("modeling_auto", "auto_mappings", "configuration_auto"):
        if found := re.search(rf"^{name} = .*?^\)", _source(f"auto/{file}.py"), re.MULTILINE | re.DOTALL):
            return dict(re.findall(r'\(\s*"([^"]+)",\s*"([^"]+)"', found[0]))
    return {}


@cache
def _source(path: str) -> str:
    package = find_spec("transformers")
    try:
        return (Path(package.origin).parent / "models" / path).read_text("utf-8") if package and package.origin else ""
    except OSError:
        return ""
