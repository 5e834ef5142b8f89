"""The `model` blocks of a recipe."""

import json
import os
import re
from dataclasses import asdict, dataclass

from distrl.compiler.families.config import BadConfig
from distrl.compiler.families.guess import LeftToTransformers, guess_architecture
from distrl.compiler.families.registry import catalogue, catalogued, family_of, read_config
from distrl.compiler.importers.verl.settings import Settings
from distrl.compiler.importers.verl.writing import Entries
from distrl.compiler.models.sources import source_file
from distrl.compiler.plan.architecture import Shape
from distrl.dsl.load import read_text
from distrl.dsl.values import Quoted

DEFAULT_MODEL = "~/models/deepseek-llm-7b-chat"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Without a config.json, a name is all there is to go by.
_OWN_FAMILY = re.compile(r"qwen[23]|qwq|llama-?[23]|smollm2|mi[sx]tral|deepseek-(v3|r1|llm)|moonlight|glm-4\.[567]")
_OTHER_FAMILY = re.compile(
    r"(?<![a-z])(vl|vision|omni|llava|internvl|minicpm|gemma|gpt.?oss|seed.?oss|nemotron|mimo|phi|olmo|granite|minimax"
    r"|hunyuan|hy3|internlm|llama.?4|deepseek.?v(2|3\.2|4)|glm.?(5|4\.\dv)|kimi.?k2[._]\d|qwen1\.5.moe)(?![a-z])"
)


@dataclass(frozen=True)
class Model:
    name: str
    entries: Entries
    shape: Shape | None  # where its config.json or the catalogue has it


def read_model(settings: Settings, name: str, key: str, default: str, row_tokens: int) -> Model:
    """`key` is that of its path."""
    default, parent = settings.default_path(key, default, f"/path/to/{name}"), key.rpartition(".")[0]
    source = _source(settings, settings.text(key, default, f"{name}.source"))
    entries: Entries = {"source": Quoted(source)}
    if tokenizer := settings.text(f"{parent}.tokenizer_path", "", f"{name}.tokenizer"):
        entries["tokenizer"] = Quoted(_source(settings, tokenizer))
    config = source_file(os.path.expanduser(source), "config.json", read_text)
    if config and os.path.isfile(config):
        shape = _configured(config.read_bytes())
    elif (shape := _published(source)) is None:
        folder = os.path.basename(source).lower()
        hub_id = next((each for each in catalogue() if each.lower().endswith(f"/{folder}")), "")
        if shape := _published(hub_id):
            entries |= {size: value for size, value in asdict(shape).items() if value is False or value}
            settings.note(f"{source} is not here, so the spec states the shape of {hub_id}. Loading checks it.")
        else:
            _unchecked(settings, key, source)
    for override in ("override_config", "override_config.model_config"):
        if context := settings.count(f"{parent}.{override}.max_position_embeddings", 0, f"{name}.context"):
            return Model(name, entries | {"context": context}, shape)
    if shape and shape.context < row_tokens:
        entries["context"] = row_tokens
        settings.note(f"Rows reach {row_tokens} tokens, past the {shape.context} of {source}, so `context` is raised.")
    return Model(name, entries, shape)


def check_initial_weights(settings: Settings, role: str, model: Model) -> None:
    """With distributed checkpoints, verl takes a role's first weights from one, and not from the model's path."""
    key, source = f"{role}.megatron.dist_checkpointing_path", str(model.entries["source"])
    if not settings.value(f"{role}.megatron.use_dist_checkpointing"):
        return
    path = str(settings.value(key, ""))
    # A folder that is named after the model is most likely its conversion.
    is_other = bool(path) and os.path.basename(source).lower() not in os.path.basename(path.rstrip("/")).lower()
    settings.unsupported(key, f"verl starts from these weights, and distrl from those of {source}", is_other)
    settings.warn(
        f"verl loads the first weights from {path or 'dist_checkpointing_path'}, and distrl from {source}. "
        "If they differ, convert that checkpoint to Hugging Face's format and give it as the model's path."
    )


def _unchecked(settings: Settings, key: str, source: str) -> None:
    name = "/".join(source.lower().split("/")[-2:])
    if _OTHER_FAMILY.search(name) or (_HUB_ID.fullmatch(source) and not _OWN_FAMILY.search(name)):
        settings.unsupported(
            key,
            "this model is of none of distrl's families, and without its config.json it is not known whether the "
            "transformers engine can run it. Import where that file is at hand",
        )
    else:
        settings.note(f"{source} has no config.json here, so its family, layouts and memory are not checked.")


def _source(settings: Settings, text: str) -> str:
    is_hub_id = _HUB_ID.fullmatch(text) and not os.path.isdir(settings.path(text))
    return text if is_hub_id else settings.path(text)


def _published(source: str) -> Shape | None:
    return found.shape if (found := catalogued(source)) else None


def _configured(text: bytes) -> Shape | None:
    try:
        config = json.loads(text)
        return (read_config if family_of(config) else guess_architecture)(config).shape
    except (BadConfig, LeftToTransformers, ValueError, TypeError, AttributeError):
        return None  # compiling the spec says why
