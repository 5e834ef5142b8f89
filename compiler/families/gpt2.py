"""GPT-2."""

from dataclasses import replace
from typing import Any, ClassVar

from distrl.compiler.families.config import Config, layer_count, number, size
from distrl.compiler.families.family import Family
from distrl.compiler.families.names import Names
from distrl.compiler.plan.architecture import Architecture, Attention, Dense, Shape

_NAMES = Names(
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
)


class Gpt2(Family):
    name, class_name, norm = "gpt2", "GPT2", "layer"
    assumed: ClassVar[dict[str, Any]] = {"tie_word_embeddings": True}
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }

    def read(self, config: Config) -> Architecture:
        usual = {"num_hidden_layers": layer_count(config, "n_layer"), "hidden_size": size(config, "n_embd")}
        usual["max_position_embeddings"] = size(config, "n_positions", 1024)
        return replace(super().read({**config, **usual}), norm_eps=number(config, "layer_norm_epsilon", 1e-5))

    def mixer(self, config: Config, layer: int) -> Attention:
        heads = size(config, "n_head")
        head_size = size(config, "n_embd") // heads
        return Attention(heads=heads, kv_heads=heads, head_size=head_size, qkv_bias=True, out_bias=True)

    def feed_forward(self, config: Config, layer: int) -> Dense:
        return Dense(width=size(config, "n_inner", 4 * size(config, "n_embd")), activation="gelu_tanh", bias=True)

    def rope(self, config: Config) -> None:
        return None

    def sizes(self, shape: Shape) -> dict[str, Any]:
        sizes = {"n_layer": shape.layers, "n_embd": shape.hidden, "n_head": shape.heads, "n_inner": shape.ffn}
        return sizes | {"n_positions": shape.context, "vocab_size": shape.vocab, "tie_word_embeddings": shape.tied}

    def names(self, architecture: Architecture) -> Names:
        return _NAMES

    def model_class(self, scalar_head: bool, wrapped: bool) -> str:
        return super().model_class(scalar_head, wrapped) if scalar_head else "GPT2LMHeadModel"


FAMILY = Gpt2()
