"""A source's config.json: what it adds to the plan's model, and the file that an export or an outside engine gets."""

import json
from dataclasses import asdict, replace
from typing import Any

from distrl.compiler.families.config import BadConfig
from distrl.compiler.families.guess import context_limit, guess_architecture
from distrl.compiler.families.registry import all_families, config_for, read_config
from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.model import Model, fits_source
from distrl.runtime.errors import InputError
from distrl.runtime.hub import source_of
from distrl.runtime.weights.table import tensor_shapes

# These describe the source's own files, code or head.
_DROPPED = ("quantization_config", "auto_map", "_name_or_path", "transformers_version", "id2label", "label2id")
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")  # which are not loaded


def source_config(model: Model) -> dict[str, Any]:
    """Empty for a model without a source."""
    repository = source_of(model)
    config = repository.read_json("config.json") if repository else {}
    if config is None:
        raise InputError(f"cannot find config.json of {model.source}")
    return config


def settled(model: Model) -> Model:
    """With the architecture of its source, which the compiler may not have seen, and which must have its tensors."""
    if model.source is None:
        return model
    if model.architecture.on_transformers:
        return _settled_on_transformers(model)
    ours, theirs = model.architecture, source_architecture(model)
    differences = [
        f"`{key}` is {json.dumps(value)} in the spec and {json.dumps(getattr(theirs.shape, key))} there"
        for key, value in asdict(ours.shape).items()
        if not fits_source(key, value, theirs.shape)
    ]
    if differences:
        raise InputError(f"the model disagrees with config.json of {model.source}: {'; '.join(differences)}")
    if theirs.rope is None and ours.context > theirs.context:
        raise InputError(f"`context` is {ours.context}, but {model.source} has learned only {theirs.context} positions")
    theirs = replace(theirs, context=ours.context, tied=ours.tied)
    is_alike = (ours.layers, ours.wrapped) == (theirs.layers, theirs.wrapped)
    if not is_alike and (odd := tensor_shapes(ours) ^ tensor_shapes(theirs)):
        raise InputError(
            f"the plan and config.json of {model.source} disagree about `{min(odd)[0]}`. "
            "Compile the spec again, where that file is at hand"
        )
    return replace(model, architecture=theirs, provisional=False)


def _settled_on_transformers(model: Model) -> Model:
    """The plan's layers are a guess, so only what a run relies on is compared."""
    config, ours = source_config(model), model.architecture
    try:
        theirs, limit = guess_architecture(config), context_limit(config)
    except BadConfig as error:
        raise InputError(f"config.json of {model.source}: {error}") from error
    if not model.provisional and (ours.model_type, ours.vocab) != (theirs.model_type, theirs.vocab):
        raise InputError(f"config.json of {model.source} is of another model than the plan's. Compile the spec again")
    if limit and ours.context > limit[0]:
        raise InputError(
            f"`context` is {ours.context}, but that of {model.source} can be at most {limit[0]}: {limit[1]}"
        )
    return model


def plain_config(model: Model) -> dict[str, Any]:
    """The source's config.json, without what would make transformers fetch code or expect quantized weights."""

    def plain(config: dict[str, Any]) -> dict[str, Any]:
        kept = {key: it for key, it in config.items() if key not in _DROPPED and not key.endswith("_implementation")}
        return {key: plain(it) if isinstance(it, dict) else it for key, it in kept.items()}

    return plain(source_config(model))


def source_architecture(model: Model) -> Architecture:
    try:
        return read_config(source_config(model))
    except BadConfig as error:
        raise InputError(f"config.json of {model.source}: {error}") from error


def written_config(model: Model, scalar_head: bool = False) -> dict[str, Any]:
    """In the older spelling, which every version of transformers reads."""
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}} if scalar_head else {}
    if model.architecture.on_transformers:
        config = plain_config(model)
        for part in (config, config.get("text_config") or {}):
            part |= {key: 0 for key in _PREDICTION_LAYERS if key in part}
        return config | labels
    shape, wrapped = model.shape, model.architecture.wrapped
    family, made_up = all_families()[shape.family], config_for(shape)
    config = {key: value for key, value in (source_config(model) or made_up).items() if key not in _DROPPED}
    text = config["text_config"] if wrapped else config
    text |= family.assumed | text  # vLLM assumes other things than transformers, such as a softmax router
    text |= family.sizes(shape) | {key: 0 for key in _PREDICTION_LAYERS if key in text}
    text["model_type"] = made_up["model_type"]
    if not wrapped and (rope := config.pop("rope_parameters", None)) and not config.get("rope_scaling"):
        config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        config["rope_scaling"] = None if rope in ({}, {"rope_type": "default"}) else rope
    config |= {"architectures": [family.model_class(scalar_head, wrapped)], "tie_word_embeddings": shape.tied}
    return config | labels


def text_config(model: Model) -> dict[str, Any]:
    """As `written_config`, for the text model without its wrapper."""
    config, family = written_config(model), all_families()[model.architecture.family]
    text: dict[str, Any] = config["text_config"] if model.architecture.wrapped else config
    return text | {"architectures": [family.model_class(scalar_head=False, wrapped=False)]}
