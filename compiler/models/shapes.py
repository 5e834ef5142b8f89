"""A model's shape: from the spec, else from its config.json, else from the catalogue."""

import json
import os
from dataclasses import asdict, fields, replace
from typing import Any

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.families.config import BadConfig, Config, UnsupportedSetting
from distrl.compiler.families.guess import LeftToTransformers, context_limit, guess_architecture
from distrl.compiler.families.registry import (
    architecture_for,
    catalogue,
    catalogued,
    family_of,
    likely_architecture,
    read_config,
)
from distrl.compiler.models.consistency import IMPOSSIBLE_SHAPE, check_shape, mixtures
from distrl.compiler.models.earlier_runs import earlier_model
from distrl.compiler.models.sources import resolve_source, source_file
from distrl.compiler.plan.architecture import TRANSFORMERS, Architecture, Shape
from distrl.compiler.plan.model import Model, fits_source
from distrl.compiler.plan.runs import is_remote
from distrl.compiler.templates import template_text
from distrl.dsl.diagnostic import Check, Diagnostic, Refusal
from distrl.dsl.schema import blocks
from distrl.dsl.spec import Spec
from distrl.dsl.values import written
from distrl.dsl.wording import closest, listing

_CONFIG = """{"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4,
"intermediate_size": 256, "vocab_size": 256}"""

INCOMPLETE_SHAPE = Check(
    "incomplete-shape",
    "error",
    """A model's shape cannot be known, and is needed.

    Without a `source`, the spec gives `family`, `layers`, `hidden`, `heads`, `vocab` and `context`, and for a mixture
    `experts` and `top_k`. With one, `compile` and `run` need its config.json.""",
    example="""
    - model tiny { family = llama, layers = 4, hidden = 64, heads = 4 }
    + model tiny { family = llama, layers = 4, hidden = 64, heads = 4, vocab = 256, context = 128 }""",
    context=SUPERVISED,
)
UNKNOWN_SHAPE = Check(
    "unknown-shape",
    "warning",
    """A model's config.json is not at hand, so the checks that need its shape are skipped.

    `lint` never uses the network. It looks in the source's folder, in the Hugging Face cache, and in a catalogue of
    widely used models. `distrl compile` downloads the file.""",
    example="""
    - model tiny { source = "Qwen/Qwen2.5-0.5B-Instuct" }
    + model tiny { source = "HuggingFaceTB/SmolLM2-1.7B" }
      pool main { device = cpu }""",
    context=SUPERVISED,
)
UNUSABLE_CONFIG = Check(
    "unusable-config",
    "error",
    """A source's config.json is damaged, or describes a model or a setting that distrl does not compute.

    A setting that one of distrl's families lacks can run on the transformers engine, with `family = transformers`.""",
    example="""
    - model tiny { source = "./bert" }
    + model tiny { source = "./llama" }""",
    context=SUPERVISED,
    files={"bert/config.json": '{"model_type": "bert"}', "llama/config.json": _CONFIG},
)
SHAPE_CONFLICT = Check(
    "shape-conflict",
    "error",
    """The spec and the source's config.json disagree about a shape, so the weights would not load.

    Only `context` may differ, and on the Megatron engine `tied = false` gives a tied model a head of its own.""",
    example="""
    - model tiny { source = "./llama", layers = 2 }
    + model tiny { source = "./llama" }""",
    context=SUPERVISED,
    files={"llama/config.json": _CONFIG},
)
UNLIKE_CATALOGUE = Check(
    "unlike-catalogue",
    "warning",
    """The spec's shape differs from the published shape of its source.

    The spec's is used for the checks. The source's own config.json decides when the weights load.""",
    example="""
    - model tiny { source = "HuggingFaceTB/SmolLM2-1.7B", layers = 12 }
    + model tiny { source = "HuggingFaceTB/SmolLM2-1.7B", layers = 24 }""",
    context=SUPERVISED,
)
_REQUIRED = ("family", "layers", "hidden", "heads", "vocab", "context")


def resolve_models(context: Context, shapes_needed: bool) -> None:
    used = {context.model_name(role) for role in context.spec.roles}
    for name, block in context.spec.models.items():
        with context.attempt():
            source = block.source and resolve_source(block.source, context.spec.read)
            tokenizer = block.tokenizer and resolve_source(block.tokenizer, context.spec.read)
            earlier = earlier_model(context, name, source) if source else None
            try:
                configured = earlier.architecture if earlier else _configured(context, name, source or "")
            except LeftToTransformers as error:
                context.shapeless.add(str(source))
                message, check = (
                    f"the shape of `{name}` is unknown: {error}",
                    INCOMPLETE_SHAPE if shapes_needed else UNKNOWN_SHAPE,
                )
                context.report(check(message, context.spec.mark(f"{name}.source"), help="install distrl's `run` extra"))
                continue
            if found := _architecture(context, name, block, source, configured):
                context.models[name] = Model(
                    architecture=found,
                    provisional=earlier.provisional if earlier else bool(source) and not configured,
                    source=source,
                    from_run=earlier is not None,
                    tokenizer=tokenizer or source,
                    chat_template=template_text(context, f"{name}.chat_template", block.chat_template),
                    chat_template_kwargs=(earlier.chat_template_kwargs if earlier else {}) | block.chat_template_kwargs,
                )
            elif source and name in used:
                context.shapeless.add(source)
                context.report(_unknown(context, name, source, shapes_needed))


def sources_without_shape(spec: Spec) -> list[str]:
    context = Context(spec)
    resolve_models(context, shapes_needed=False)
    return sorted(context.shapeless)


def _architecture(
    context: Context, name: str, block: blocks.Model, source: str | None, configured: Architecture | None
) -> Architecture | None:
    given = {each.name: value for each in fields(Shape) if (value := getattr(block, each.name)) is not None}
    required = _REQUIRED + (("experts", "top_k") if block.family in mixtures() else ())
    missing = [key for key in required if key not in given]
    known = configured or catalogued(source or "")
    if block.family == TRANSFORMERS or (known and known.on_transformers):
        return _on_transformers(context, name, given, source, known, is_own_config=configured is not None)
    if source and known:
        conflict = _conflict(context, name, given, known.shape, source, is_own_config=configured is not None)
        if conflict and conflict.severity == "error":
            raise Refusal(conflict)
        if conflict:
            context.report(conflict)
        if not conflict:
            check_shape(context, name, asdict(known.shape) | given)
            return replace(known, **{key: given[key] for key in ("context", "tied") if key in given})
        if missing:
            return _made_up(context, name, asdict(known.shape) | given)
    if missing and not source:
        message = f"model `{name}` has no `source`, so it needs {listing(missing)}"
        help = 'add them, or a `source = "hub id or folder"`'
        raise Refusal(INCOMPLETE_SHAPE(message, context.spec.span(name), help=help))
    if missing:
        return None
    made_up = _made_up(context, name, given)
    return likely_architecture(made_up.shape) if source else made_up


def _on_transformers(
    context: Context,
    name: str,
    given: dict[str, Any],
    source: str | None,
    known: Architecture | None,
    is_own_config: bool,
) -> Architecture | None:
    if source is None:
        message = f"model `{name}` has no `source`, whose config.json would tell transformers what to build"
        help = "add one, or name one of distrl's own families to train from random weights"
        raise Refusal(INCOMPLETE_SHAPE(message, context.spec.mark(f"{name}.family"), help=help))
    if known is None:
        return None
    known = replace(known, family=TRANSFORMERS, model_type=known.model_type or known.family)
    if conflict := _conflict(context, name, given, known.shape, source, is_own_config):
        if conflict.severity == "error":
            raise Refusal(conflict)
        context.report(conflict)
    return replace(known, context=given.get("context", known.context))


def _made_up(context: Context, name: str, given: dict[str, Any]) -> Architecture:
    try:
        architecture = architecture_for(shape := check_shape(context, name, given))
        for key, value in asdict(architecture.shape).items():
            if value != getattr(shape, key):
                raise BadConfig(f"{shape.family} cannot have {key} = {getattr(shape, key)} here, only {value}")
    except BadConfig as error:
        raise Refusal(IMPOSSIBLE_SHAPE(f"in `{name}`, {error}", context.spec.span(name))) from None
    return architecture


def _configured(context: Context, name: str, source: str) -> Architecture | None:
    path = source_file(source, "config.json", context.spec.read) if source else None
    if path is None:
        return None
    try:
        config = json.loads(context.spec.read(path))
        if not isinstance(config, dict):
            raise ValueError("it does not hold a JSON object")
        return _read(context, name, config)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except LeftToTransformers:
        raise
    except (OSError, ValueError, TypeError, RecursionError) as error:
        message = f"the config.json of `{name}` cannot be used: {getattr(error, 'strerror', error)}"
        way_out = "with `family = transformers`, that library's own code computes the model"
        help = way_out if isinstance(error, UnsupportedSetting) and _is_guessable(config) else None
        marks = context.spec.mark(f"{name}.source")
        raise Refusal(UNUSABLE_CONFIG(message, marks, notes=[str(path)], help=help)) from None


def _read(context: Context, name: str, config: Config) -> Architecture:
    block = context.spec.models[name]
    if block.family != TRANSFORMERS and family_of(config):
        return read_config(config)
    guessed = guess_architecture(config)
    if block.context and (limit := context_limit(config)) and block.context > limit[0]:
        message = f"the `context` of `{name}` can be at most {limit[0]:,}: {limit[1]}"
        raise Refusal(SHAPE_CONFLICT(message, context.spec.mark(f"{name}.context"), help="lower it"))
    return guessed


def _is_guessable(config: Config) -> bool:
    try:
        guess_architecture(config)
    except BadConfig:
        return False
    return True


def _conflict(
    context: Context, name: str, given: dict[str, Any], known: Shape, source: str, is_own_config: bool
) -> Diagnostic | None:
    actual = asdict(known)
    differing = [key for key, value in given.items() if not fits_source(key, value, known)]
    if known.family == "gpt2" and given.get("context", 0) > known.context:
        differing.append("context")  # its positions are learned, and there are no more of them
    if known.family == TRANSFORMERS and known.tied and given.get("tied") is False:
        differing.append("tied")  # the model's own code ties them
    if not differing:
        return None
    spec, check = context.spec, SHAPE_CONFLICT if is_own_config else UNLIKE_CATALOGUE
    return check(
        f"model `{name}` differs from {'the config.json' if is_own_config else 'the published shape'} of its source",
        *(spec.mark(f"{name}.{key}", f"the source has {written(actual[key])}") for key in differing),
        spec.mark(f"{name}.source"),
        notes=[f"{key} is {written(given[key])} here, and {written(actual[key])} in {source}" for key in differing],
        help="leave the shape to the source, or remove `source` to train this shape from random weights",
    )


def _unknown(context: Context, name: str, source: str, needed: bool) -> Diagnostic:
    is_place = os.path.isabs(source) or is_remote(source)
    where = "is not there" if is_place else "is not in the Hugging Face cache"
    message = f"the shape of `{name}` is unknown: the config.json of {source} {where}"
    help = "write the shape in the spec" + ("" if is_place else f", or `hf download {source} config.json`")
    if is_place and not os.path.exists(source):
        help = f"if it is to be a run's folder, do that run first; or {help}"
    if all(getattr(context.spec.models[name], key) for key in _REQUIRED):
        help = "this family's layers need more sizes than a spec can write: compile where its config.json is at hand"
    if context.spec.models[name].family == TRANSFORMERS:
        help = "put it there" if os.path.isabs(source) else f"run `hf download {source} config.json`"
    meant = closest(source, (known for known in catalogue() if abs(len(known) - len(source)) <= 1))
    if meant and meant.split("/")[0].lower() == source.split("/")[0].lower():
        help += f"; or did you mean `{meant}`?"
    marks = context.spec.mark(f"{name}.source")
    if needed:
        return INCOMPLETE_SHAPE(message, marks, help=help)
    skipped = (
        "skipped: heads, layers and experts against the layouts; lengths against the context; vocabularies; memory"
    )
    return UNKNOWN_SHAPE(message, marks, notes=[skipped], help=help)
