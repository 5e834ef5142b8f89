"""What each family calls its tensors on the Hugging Face hub."""

from dataclasses import dataclass, replace

from distrl.compiler.plan.model import Family

SCALAR_HEAD = "score.weight"


@dataclass(frozen=True, kw_only=True)
class Names:
    embedding: str = "model.embed_tokens.weight"
    positions: str | None = None
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head.weight"
    # Inside a layer:
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    transposed: bool = False  # a layer's matrices are [in, out]


_LLAMA = Names()
_OTHERS: dict[Family, Names] = {
    "mixtral": replace(_LLAMA, mlp="block_sparse_moe", up=("w1", "w3"), down="w2"),
    "gpt2": Names(
        embedding="transformer.wte.weight",
        positions="transformer.wpe.weight",
        layers="transformer.h",
        final_norm="transformer.ln_f",
        attention_norm="ln_1",
        attention="attn",
        qkv=("c_attn",),
        out="c_proj",
        mlp_norm="ln_2",
        up=("c_fc",),
        down="c_proj",
        transposed=True,
    ),
}


def names_of(family: Family) -> Names:
    return _OTHERS.get(family, _LLAMA)
