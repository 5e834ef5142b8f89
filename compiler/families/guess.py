"""A model that transformers computes. Its layers are guessed from config.json's usual keys, for estimates alone."""

import json
from collections.abc import Iterator
from typing import Any

from distrl.compiler.families import installed
from distrl.compiler.families.config import MOST_LAYERS, BadConfig, Config
from distrl.compiler.families.quantization import SUPPORTED, can_widen
from distrl.compiler.plan.architecture import (
    TRANSFORMERS,
    Architecture,
    Attention,
    Dense,
    Experts,
    FeedForward,
    Layer,
    Rope,
    patterned,
)

_UNLIMITED = 2**20  # the context of a model that states none
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


class LeftToTransformers(BadConfig):
    """The file may be sound."""


def guess_architecture(config: Config) -> Architecture:
    _require_causal_lm(config)
    text = _text_settings(config)
    hidden, vocab = _needed(text, "hidden_size", "n_embd", "d_model"), _needed(text, "vocab_size")
    listed = (len(text[key]) for key in ("layers_block_type", "hybrid_override_pattern") if text.get(key))
    if (layers := _first(text, *_LAYERS) or next(listed, 0) or _needed(text, *_LAYERS)) > MOST_LAYERS:
        raise BadConfig(f"it has {layers:,} layers, and the most is {MOST_LAYERS:,}")
    heads = _first(text, "num_attention_heads", "n_head", "n_heads", "num_heads") or 1
    mixer = Attention(
        heads=heads,
        kv_heads=_first(text, "num_key_value_heads") or heads,
        head_size=_first(text, "head_dim") or max(hidden // heads, 1),
    )
    kinds, pattern = patterned(Layer(mixer, _feed_forward(text, hidden, layer)) for layer in range(layers))
    positions, steady = _first(text, *_POSITIONS), _first(text, "keep_window_size") or steady_positions(text)
    is_learned = positions and not any(key.startswith(("rope_", "rotary_")) for key in text)
    return Architecture(
        family=TRANSFORMERS,
        model_type=config["model_type"],
        hidden=hidden,
        vocab=vocab,
        context=min(positions or _UNLIMITED, steady or positions or _UNLIMITED),
        tied=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        kinds=kinds,
        pattern=pattern,
        rope=None if is_learned else Rope(channels=mixer.head_size),
        wrapped=_is_nested(config) or _is_flat_wrapper(config),
    )


def context_limit(config: Config) -> tuple[int, str] | None:
    """The most that a spec's `context` can be, and why."""
    text = _text_settings(config)
    if kept := _first(text, "keep_window_size"):
        return kept, "past that it drops keys by a rank whose ties would depend on the batching"
    if steady := steady_positions(text):
        return steady, "past that its RoPE follows the longest row of a batch, so results would depend on the batching"
    guessed = guess_architecture(config)
    return None if guessed.rope else (guessed.context, "it has no further positions")


def steady_positions(text: Config) -> int | None:
    """Where RoPE's frequencies change with a batch's length: the length up to which they do not."""
    limits = []
    for rope in _rope_settings(text.get("rope_scaling") or text.get("rope_parameters")):
        kind, longest = str(rope.get("rope_type", rope.get("type"))), _first(text, *_POSITIONS)
        if "dynamic" in kind:
            limits.append(longest)
        elif kind in ("longrope", "su"):
            key = "original_max_position_embeddings"
            limits.append(_first(text, key) or _first(rope, key) or longest)
    return min(filter(None, limits), default=None)


def _rope_settings(rope: Any) -> Iterator[Config]:
    """Some models have a set for each type of layer."""
    if isinstance(rope, dict):
        yield rope
        yield from (each for each in rope.values() if isinstance(each, dict))


def _require_causal_lm(config: Config) -> None:
    model_type, text = config.get("model_type"), _text_settings(config)
    if not isinstance(model_type, str):
        raise BadConfig("`model_type` is missing")
    named = f"`model_type` = {json.dumps(model_type)}"
    # Qwen2.5-VL's file has the text model's settings at the top.
    is_wrapper = installed.is_vision_wrapper(model_type) and (_is_nested(config) or _is_flat_wrapper(config))
    if installed.is_installed() and not (installed.is_causal_lm(model_type) or is_wrapper):
        remote = ", and distrl never runs the code that its `auto_map` names" if config.get("auto_map") else ""
        raise BadConfig(f"{named} is no causal language model of the installed transformers{remote}")
    if config.get("is_encoder_decoder") or text.get("is_encoder_decoder"):
        raise BadConfig(f"{named} has an encoder, and distrl trains causal language models alone")
    if model_type == "rwkv":
        raise BadConfig(f"{named} rescales its own weights in evaluation mode, which distrl uses to turn dropout off")
    # Encoders of BERT's kind have a causal class too, which `is_decoder` switches on.
    is_encoder = "type_vocab_size" in text and not text.get("is_decoder")
    if is_encoder or text.get("is_causal") is False or text.get("use_bidirectional_attention") in (True, "all"):
        raise BadConfig(f"with these settings, tokens of {named} see later ones, so it is no causal language model")
    packing = config.get("quantization_config")
    is_blocks = model_type == "gpt_oss" and isinstance(packing, dict) and packing.get("quant_method") == "mxfp4"
    if packing is not None and not (is_blocks or can_widen(packing)):
        raise BadConfig(f"its `quantization_config` is not supported (supported: gpt-oss's MXFP4, {SUPPORTED})")


def _is_nested(config: Config) -> bool:
    return isinstance(config.get("text_config"), dict)


def _is_flat_wrapper(config: Config) -> bool:
    return not installed.is_causal_lm(config["model_type"]) and "vision_config" in config and "vocab_size" in config


def _text_settings(config: Config) -> Config:
    """With the defaults of transformers, and under its common names too."""
    inner = config.get("text_config")
    text = inner if isinstance(inner, dict) else config
    own, inner_type = text.get("model_type"), f"{config.get('model_type')}_text"
    is_flat = text is config and own is not None and _is_flat_wrapper(config)
    defaults = installed.defaults_of(str(inner_type if own is None or is_flat else own))
    settings = defaults | dict(text)
    aliases = defaults.get("attribute_map", {}).items()
    return {common: settings[own] for common, own in aliases if own in settings} | settings


def _feed_forward(text: Config, hidden: int, layer: int) -> FeedForward:
    width = _first(text, "intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size") or 4 * hidden
    count, top_k = _first(text, *_EXPERTS), _first(text, "num_experts_per_tok", "top_k_experts", "moe_k") or 1
    if count > 1 and layer >= _first(text, "first_k_dense_replace", "num_dense_layers"):
        return Experts(count=count, top_k=min(top_k, count), width=_first(text, "moe_intermediate_size") or width)
    activation = str(text.get("hidden_act") or text.get("activation_function") or "silu")
    return Dense(width=width, activation="swiglu" if activation in ("silu", "swish") else "gelu_tanh")


def _first(config: Config, *keys: str) -> int:
    """The first of these that is a positive whole number, or 0."""
    return next((value for key in keys if type(value := config.get(key)) is int and 0 < value < 2**63), 0)


def _needed(config: Config, *keys: str) -> int:
    if value := _first(config, *keys):
        return value
    if keys[0] not in config and not installed.is_installed():
        raise LeftToTransformers(
            f"its config.json leaves `{keys[0]}` to the defaults of transformers, which is not installed"
        )
    raise BadConfig(f"`{keys[0]}` is missing, or is no positive whole number")
