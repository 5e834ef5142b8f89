"""The seconds that one rank takes for one layer's forward pass, by cause."""

from functools import lru_cache
from typing import NamedTuple

from distrl.compiler.estimate.hardware import Hardware
from distrl.compiler.estimate.parameters import kv_width, local_vocab, qkv_width, up_width
from distrl.compiler.plan.model import Shape
from distrl.compiler.plan.placement import Parallel

# The share of the rated FLOP/s that a very large matrix product reaches, and that fused attention does.
MATMUL_EFFICIENCY = 0.9
ATTENTION_EFFICIENCY = 0.4
# A product streams its weights once, but its tiles pass over the tokens several times, so narrow matrices are slow.
OPERAND_PASSES = 4
# The norms, rotations, activations and residual sums read or write a token's vectors about this often in a layer.
ELEMENTWISE_PASSES = 8
# Python takes this long to start one operation, and a device that is faster waits.
LAUNCH_SECONDS = 10e-6
LAUNCHES_PER_LAYER = 30
LAUNCHES_PER_EXPERT = 6


class LayerTime(NamedTuple):
    compute: float
    attention: float  # the part of `compute` that selective recomputation repeats
    tp: float
    cp: float
    ep: float


def matmul(hardware: Hardware, size: int, rows: float, inner: float, columns: float) -> float:
    traffic = size * (inner * columns + OPERAND_PASSES * rows * (inner + columns))
    return 2 * rows * inner * columns / (MATMUL_EFFICIENCY * hardware.flops) + traffic / hardware.memory_bandwidth


@lru_cache(maxsize=256)
def layer_time(
    shape: Shape, parallel: Parallel, hardware: Hardware, size: int, tokens: float, length: float
) -> LayerTime:
    """For a pass of `tokens` tokens in rows of `length`, of which this cp rank has its share."""
    tp, cp = parallel.tp, parallel.cp
    own = tokens / cp
    flops = 2 * own * length * shape.heads * shape.head_size / tp  # half of the square is masked
    attention = flops / (ATTENTION_EFFICIENCY * hardware.flops)
    compute = max(_projections(shape, parallel, hardware, size, own) + attention, _launches(shape, parallel, own))
    gathers, exchange = _traffic(shape, parallel, hardware, own * shape.hidden * size)
    keys = hardware.gather(2 * tokens * kv_width(shape, tp) * size, cp, tp)
    return LayerTime(compute, attention, gathers, keys, exchange)


def decode_time(
    shape: Shape, parallel: Parallel, hardware: Hardware, size: int, rows: float, cached: float
) -> LayerTime:
    """For one new token in each of `rows` rows, which have `cached` tokens before it."""
    attention = rows * cached * 2 * kv_width(shape, parallel.tp) * size / hardware.memory_bandwidth
    compute = max(_projections(shape, parallel, hardware, size, rows) + attention, _launches(shape, parallel, rows))
    gathers, exchange = _traffic(shape, parallel, hardware, rows * shape.hidden * size)
    return LayerTime(compute, attention, gathers, 0.0, exchange)


def head_time(shape: Shape, tp: int, hardware: Hardware, size: int, targets: float) -> float:
    vocab = local_vocab(shape, tp)
    softmax = ELEMENTWISE_PASSES * targets * vocab * 4 / hardware.memory_bandwidth
    return matmul(hardware, size, targets, shape.hidden, vocab) + softmax


def forward_flops(shape: Shape, tokens: int, length: int, logits: int) -> float:
    """What the model needs for tokens in rows of `length`, of which `logits` reach the vocabulary."""
    queries = shape.heads * shape.head_size
    widths = qkv_width(shape) + queries + max(1, shape.top_k) * (up_width(shape) + shape.ffn) + shape.experts
    layer = 2 * tokens * (shape.hidden * widths + length * queries)
    return shape.layers * layer + 2 * logits * shape.hidden * shape.vocab


def _traffic(shape: Shape, parallel: Parallel, hardware: Hardware, stream: float) -> tuple[float, float]:
    """The seconds for tp and for ep, when a rank's tokens take `stream` bytes."""
    gather = hardware.gather(stream, parallel.tp, 1)
    if not shape.experts:
        return 4 * gather, 0.0
    routed, shards = stream / parallel.tp * shape.top_k, parallel.expert_tp
    gathers = 2 * gather + 2 * hardware.gather(routed * shards, shards, 1)
    return gathers, 2 * hardware.all_to_all(routed, parallel.ep, shards)


def _projections(shape: Shape, parallel: Parallel, hardware: Hardware, size: int, tokens: float) -> float:
    hidden, tp = shape.hidden, parallel.tp
    seconds = matmul(hardware, size, tokens, hidden, qkv_width(shape) / tp)
    seconds += matmul(hardware, size, tokens, shape.heads * shape.head_size / tp, hidden)
    count, rows, shards = 1.0, tokens, tp
    if shape.experts:
        shards = parallel.expert_tp
        routed = tokens / tp * shape.top_k * shards
        count = min(shape.experts / parallel.ep, max(1.0, routed))
        rows = routed / count
    seconds += count * matmul(hardware, size, rows, hidden, up_width(shape) / shards)
    seconds += count * matmul(hardware, size, rows, shape.ffn / shards, hidden)
    widths = 4 * hidden + qkv_width(shape) + max(1, shape.top_k) * up_width(shape) + shape.top_k * hidden
    return seconds + ELEMENTWISE_PASSES * tokens * widths / tp * size / hardware.memory_bandwidth


def _launches(shape: Shape, parallel: Parallel, tokens: float) -> float:
    experts = min(shape.experts / parallel.ep, tokens * shape.top_k)
    return LAUNCH_SECONDS * (LAUNCHES_PER_LAYER + LAUNCHES_PER_EXPERT * experts)
