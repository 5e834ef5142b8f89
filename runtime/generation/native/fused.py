"""A dense model's whole pass as C kernels. On a CPU, Megatron's Python would take a third of a decoding step."""

import torch
from torch import Tensor

from distrl.compiler.plan.architecture import Attention, Dense, Layer
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.generation.native.cache import Cache
from distrl.runtime.kernels import cpu
from distrl.runtime.kernels.matmul import packing_block

_ROWS = 512  # at a time, so that their activations stay in the processor's caches


def can_fuse(model: Engine) -> bool:
    """Any other model runs through Megatron's layers, which are also this pass's oracle."""
    architecture, role = model.architecture, model.role
    match architecture.kinds:
        case [Layer(Attention(window=0, gated=False, out_bias=False) as mixer, Dense(activation="swiglu", bias=False))]:
            llama_like = (
                architecture.norm == "rms" and architecture.rope and architecture.rope.channels == mixer.head_size
            )
            aligned = architecture.hidden % 16 == architecture.shape.ffn % 16 == 0
            return bool(llama_like) and aligned and not role.lora and role.parallel.tp == 1
    return False


class FusedPass:
    def __init__(self, model: Engine, cache: Cache) -> None:
        assert model.rope
        self._shape, self._eps = model.model.shape, float(model.architecture.norm_eps)
        self._rope, self._cache = model.rope, cache
        ((_, chunk),) = model.chunks
        self._embedding, self._last_gain = chunk.embedding.word_embeddings.weight, chunk.decoder.final_layernorm.weight
        self._layers = [dict(layer.named_parameters()) for layer in chunk.decoder.layers]

    def __call__(self, tokens: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        """Each row is one token, and may follow rows before it."""
        pieces = zip(tokens.split(_ROWS), positions.split(_ROWS), table.split(_ROWS), strict=True)
        return torch.cat([self._run(*piece) for piece in pieces])

    def _run(self, tokens: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        shape, eps, rows = self._shape, self._eps, len(tokens)
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        sizes = rows, shape.kv_heads, shape.heads // shape.kv_heads, shape.head_size
        hidden, rotation = self._embedding[tokens], self._rope.at(positions)
        normed, change = torch.empty(rows, shape.hidden), torch.zeros(rows, shape.hidden)
        query, attended = torch.empty(2, rows, queries)
        key, value = torch.empty(2, rows, keys)
        wide, gated = torch.empty(rows, max(queries + 2 * keys, 2 * shape.ffn)), torch.empty(rows, shape.ffn)
        packed = torch.empty(max(depth * packing_block(depth) for depth in (shape.hidden, queries, shape.ffn)))

        def project(inputs: Tensor, weight: Tensor, outputs: Tensor) -> None:
            width, depth = weight.shape
            cpu.call("times_transposed", inputs, weight, outputs, packed, rows, width, depth, packing_block(depth))

        def add_and_norm(gain: Tensor) -> None:
            cpu.call("rms_norm", hidden, change, gain, normed, rows, shape.hidden, eps)

        for weights, cached in zip(self._layers, self._cache.layers, strict=True):
            add_and_norm(weights["input_layernorm.weight"])
            project(normed, weights["self_attention.linear_qkv.weight"], wide)
            bias = weights.get("self_attention.linear_qkv.bias", 0)
            gains = (weights.get(f"self_attention.{name}_layernorm.weight", 0) for name in "qk")
            cpu.call("split_heads", wide, bias, *gains, *rotation, query, key, value, *sizes, eps)
            cpu.call("paged_attention", query, key, value, *cached, attended, table, positions, *sizes, table.shape[1])
            project(attended, weights["self_attention.linear_proj.weight"], change)
            add_and_norm(weights["pre_mlp_layernorm.weight"])
            project(normed, weights["mlp.linear_fc1.weight"], wide)
            cpu.call("swiglu", wide, gated, rows, shape.ffn)
            project(gated, weights["mlp.linear_fc2.weight"], change)
        add_and_norm(self._last_gain)
        return normed
