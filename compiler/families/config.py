"""Reads the values of a Hugging Face config.json, with errors that name the key."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distrl.compiler.plan.architecture import Rope, RopeScaling

Config = Mapping[str, Any]
MOST_LAYERS = 10_000


class BadConfig(ValueError):
    """Its message names the setting that is wrong, or that distrl cannot compute."""


class UnsupportedSetting(BadConfig):
    """The file is sound, and the family's layers here do not compute it."""

    def __init__(self, key: str, value: Any, allowed: tuple[Any, ...] = ()) -> None:
        choices = f" (supported: {', '.join(json.dumps(each) for each in allowed)})" if allowed else ""
        super().__init__(f"`{key}` = {json.dumps(value)} is not supported{choices}")


def number(config: Config, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise BadConfig(f"`{key}` is missing")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 2**63:
        raise BadConfig(f"`{key}` must be a positive number, but is {json.dumps(value)}")
    return float(value)


def size(config: Config, key: str, default: int | None = None) -> int:
    value = number(config, key, default)
    if not value.is_integer():
        raise BadConfig(f"`{key}` must be a whole number, but is {value}")
    return int(value)


def count(config: Config, key: str) -> int:
    """As `size`, where 0 and null mean none."""
    return size(config, key) if config.get(key) else 0


def layer_count(config: Config, key: str) -> int:
    if (layers := size(config, key)) > MOST_LAYERS:
        raise BadConfig(f"`{key}` is {layers:,}, and the most is {MOST_LAYERS:,}")
    return layers


def layer_type(config: Config, key: str, layer: int, allowed: tuple[str, ...]) -> str | None:
    """The layer's entry in a list that has one for each, if the file has that list."""
    if (types := config.get(key)) is None:
        return None
    if not isinstance(types, list) or len(types) != config["num_hidden_layers"]:
        raise BadConfig(f"`{key}` must list {config['num_hidden_layers']} layers, as `num_hidden_layers` says")
    if types[layer] not in allowed:
        raise UnsupportedSetting(key, types[layer], allowed)
    return str(types[layer])


def rope_settings(config: Config) -> Config:
    """In the spelling of transformers 5, whichever the file has."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise BadConfig(f"the RoPE settings must be an object, but are {json.dumps(rope)}")
    return {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")} | rope


def read_rope(config: Config, head_size: int, partial: bool) -> Rope:
    """Only some families' attention can turn a `partial` head."""
    rope = rope_settings(config)
    share = number(rope, "partial_rotary_factor", 1)
    if share > 1 or (share < 1 and not partial):
        raise UnsupportedSetting("partial_rotary_factor", share)
    if rope.get("full_attention"):
        raise UnsupportedSetting("full_attention", rope["full_attention"])
    if (channels := int(head_size * share)) % 2 or not channels:
        raise BadConfig(f"RoPE would turn {channels} of a head's {head_size} channels, and it turns them in pairs")
    context = size(config, "max_position_embeddings")
    return Rope(channels=channels, base=number(rope, "rope_theta", 10_000), scaling=_scaling(rope, context))


def yarn_gain(rope: Config, key: str | None = None) -> float:
    return 1 + 0.1 * (number(rope, key) if key else 1) * math.log(max(number(rope, "factor"), 1))


def _scaling(rope: Config, context: int) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind not in ("linear", "llama3", "yarn"):
        raise UnsupportedSetting("rope_type", kind, ("default", "linear", "llama3", "yarn"))
    scaling = RopeScaling(kind=kind, factor=number(rope, "factor"))
    if kind == "linear":
        return scaling
    scaling = replace(scaling, original_context=size(rope, "original_max_position_embeddings", context))
    if kind == "llama3":
        slow, fast = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
        if fast <= slow:
            raise BadConfig(f"`high_freq_factor` ({fast}) must be above `low_freq_factor` ({slow})")
        return replace(scaling, slow_turns=slow, fast_turns=fast)
    has_both = rope.get("mscale") and rope.get("mscale_all_dim")
    gain = yarn_gain(rope, "mscale") / yarn_gain(rope, "mscale_all_dim") if has_both else yarn_gain(rope)
    return replace(
        scaling,
        slow_turns=number(rope, "beta_slow", 1),
        fast_turns=number(rope, "beta_fast", 32),
        attention_factor=number(rope, "attention_factor", gain),
        truncate=bool(rope.get("truncate", True)),
    )
