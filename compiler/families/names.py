"""What a family calls its tensors on the Hugging Face hub. The defaults are Llama's."""

from dataclasses import dataclass

SCALAR_HEAD = "score.weight"


@dataclass(frozen=True, kw_only=True)
class Names:
    embedding: str = "model.embed_tokens.weight"
    positions: str | None = None
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head.weight"
    untrained: str | None = None  # the start of the names of a wrapper's own tensors, which an export copies
    # Inside a layer:
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    delta_net: str = "linear_attn"
    # Queries, keys, values, gates, and the two rates. One matrix for the first four goes key head by key head.
    delta_inputs: tuple[str, ...] = ("in_proj_qkv",) * 3 + ("in_proj_z", "in_proj_b", "in_proj_a")
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    shared_expert: str = "shared_experts"
    transposed: bool = False  # a layer's matrices are [in, out]
