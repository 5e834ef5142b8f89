"""The `model` blocks of a recipe."""

import os
import re
from dataclasses import asdict, dataclass

from distrl.compiler.families.registry import catalogue, catalogued
from distrl.compiler.importers.verl.settings import Settings
from distrl.compiler.importers.verl.writing import Entries
from distrl.compiler.plan.architecture import Shape
from distrl.dsl.values import Quoted

DEFAULT_MODEL = "~/models/deepseek-llm-7b-chat"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Model:
    name: str
    entries: Entries
    shape: Shape | None  # where the catalogue has it


def read_model(settings: Settings, name: str, key: str, default: str, row_tokens: int) -> Model:
    default = settings.default_path(f"{key}.path", default, f"/path/to/{name}")
    source = source_of(settings, settings.text(f"{key}.path", default, f"{name}.source"))
    entries: Entries = {"source": Quoted(source)}
    if tokenizer := settings.text(f"{key}.tokenizer_path", "", f"{name}.tokenizer"):
        entries["tokenizer"] = Quoted(source_of(settings, tokenizer))
    shape = _published(source)
    if shape is None and not os.path.isdir(os.path.expanduser(source)):
        folder = os.path.basename(source).lower()
        hub_id = next((each for each in catalogue() if each.lower().endswith(f"/{folder}")), "")
        if shape := _published(hub_id):
            entries |= {size: value for size, value in asdict(shape).items() if value is False or value}
            settings.note(f"{source} is not here, so the spec states the shape of {hub_id}. Loading checks it.")
    for override in ("override_config", "override_config.model_config"):
        if context := settings.count(f"{key}.{override}.max_position_embeddings", 0, f"{name}.context"):
            return Model(name, entries | {"context": context}, shape)
    if shape and shape.context < row_tokens:
        entries["context"] = row_tokens
        settings.note(f"Rows reach {row_tokens} tokens, past the {shape.context} of {source}, so `context` is raised.")
    return Model(name, entries, shape)


def source_of(settings: Settings, text: str) -> str:
    is_hub_id = _HUB_ID.fullmatch(text) and not os.path.isdir(settings.path(text))
    return text if is_hub_id else settings.path(text)


def _published(source: str) -> Shape | None:
    return found.shape if (found := catalogued(source)) else None
