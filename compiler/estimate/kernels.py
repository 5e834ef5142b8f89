"""The seconds that one rank takes for one layer, by cause. The terms follow the engine's kernels."""

from collections.abc import Callable
from functools import lru_cache
from math import hypot
from typing import NamedTuple

from distrl.compiler.cost.base import Rank
from distrl.compiler.cost.layers import LayerCost, layer_costs
from distrl.compiler.estimate.hardware import Hardware
from distrl.compiler.estimate.parameters import local_vocab
from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.devices import KERNEL_SECONDS, LAUNCH_SECONDS
from distrl.compiler.plan.kernels import LOGIT_ROWS
from distrl.compiler.plan.roles import Training

# A product streams its weights once, but its tiles pass over the tokens several times, so narrow matrices are slow.
OPERAND_PASSES = 4
# Without fused kernels, norms, rotations and activations pass over memory this many times as often.
UNFUSED_PASSES = 3
# Kernels in a plain layer's forward pass.
LAUNCHES, UNFUSED_LAUNCHES = 13, 30
CP_PASSES = 4  # over all ranks' keys, which each cp rank selects from and has a gradient for
STALL_LAUNCHES = 15  # after the host has waited for the device, these pass before it is ahead again


class Setting(NamedTuple):
    architecture: Architecture
    hardware: Hardware
    rank: Rank


class LayerTime(NamedTuple):
    """Of a forward pass."""

    products: float
    last_product: float  # the part of those that full recomputation leaves out
    attention: float
    elementwise: float
    host: float  # to launch it all; a device that is faster waits
    tp: float
    cp: float
    ep: float

    @property
    def compute(self) -> float:
        return max(self.products + self.attention + self.elementwise, self.host)

    def backward(self, training: Training) -> float:
        """Two products for each forward one, or one where the weights are frozen."""
        products = self.products * (1 if training.lora else 2)
        return max(products + 2.5 * self.attention + 1.3 * self.elementwise, 1.5 * self.host)

    def again(self, training: Training, on_cpu: bool) -> float:
        if training.recompute == "full":
            return self.compute - (0.0 if training.lora else self.last_product)
        return self.attention if training.recompute == "selective" and on_cpu else 0.0


def matmul(setting: Setting, rows: float, inner: float, columns: float) -> float:
    """Streaming the weights overlaps the rest, but imperfectly where the two take about as long."""
    hardware, size = setting.hardware, setting.rank.size
    tiles = size * OPERAND_PASSES * rows * (inner + columns) / hardware.memory_bandwidth
    arithmetic = 2 * rows * inner * columns / hardware.matmul_flops
    return hypot(arithmetic + tiles, size * inner * columns / hardware.memory_bandwidth)


@lru_cache(maxsize=256)
def layer_time(setting: Setting, tokens: float, keys: float, spans: tuple[range, ...] | None = None) -> LayerTime:
    """For a pass of `tokens` tokens that each see `keys` on average, of which this cp rank has its share."""
    hardware, parallel = setting.hardware, setting.rank.parallel
    own = tokens / parallel.cp

    def of(layer: LayerCost) -> LayerTime:
        attention = own * layer.mixer.mixing_flops(keys) / parallel.tp / hardware.attention_flops
        every_key = tokens * layer.mixer.shared_with_cp * (parallel.cp > 1)
        gathered = hardware.gather(every_key, parallel.cp, parallel.tp)
        gathered += CP_PASSES * every_key / hardware.memory_bandwidth
        return _without_attention(setting, layer, own)._replace(attention=attention, cp=gathered)

    return _mean(setting, spans, of)


def decode_time(setting: Setting, rows: float, cached: float, in_graph: bool) -> LayerTime:
    """For one new token in each of `rows` rows, which have `cached` tokens before it."""

    def of(layer: LayerCost) -> LayerTime:
        attention = rows * layer.mixer.decoding_bytes(cached) / setting.hardware.memory_bandwidth
        time = _without_attention(setting, layer, rows)
        return time._replace(attention=attention, host=0.0 if in_graph else time.host)

    return _mean(setting, None, of)


def head_time(setting: Setting, targets: float, training: Training | None = None) -> float:
    """In training, with its backward pass."""
    architecture, hardware, rank = setting
    vocab = local_vocab(architecture, rank.parallel.tp)
    product = matmul(setting, targets, architecture.hidden, vocab)
    softmax = targets * vocab * (rank.size if rank.kernels.fused else 24) / hardware.memory_bandwidth
    if training is None:
        return product + softmax
    again = rank.kernels.sliced_logits and targets > LOGIT_ROWS
    return product * ((2 if training.lora else 3) + again) + 3 * softmax


def forward_flops(architecture: Architecture, tokens: int, keys: float, logits: int) -> float:
    """What the model needs for tokens that each see `keys` on average, of which `logits` reach the vocabulary."""
    each = sum(
        it.times * (it.mixer.flops(keys) + it.feed_forward.flops(keys)) for it in layer_costs(architecture, Rank())
    )
    return tokens * each + 2 * logits * architecture.hidden * architecture.vocab


def _mean(setting: Setting, spans: tuple[range, ...] | None, of: Callable[[LayerCost], LayerTime]) -> LayerTime:
    """Over the layers in the spans, or over all."""
    layers = layer_costs(setting.architecture, setting.rank, spans) or layer_costs(setting.architecture, setting.rank)
    if len(layers) == 1:
        return of(layers[0])
    count = sum(layer.times for layer in layers)
    weighted = ([seconds * layer.times / count for seconds in of(layer)] for layer in layers)
    return LayerTime(*map(sum, zip(*weighted, strict=True)))


def _without_attention(setting: Setting, layer: LayerCost, tokens: float) -> LayerTime:
    architecture, hardware, rank = setting
    first, second = layer.mixer.effort(tokens), layer.feed_forward.effort(tokens)
    products = [it.times * matmul(setting, *it[:3]) for it in first.products + second.products]
    values = 9 * tokens * layer.mixer.share * architecture.hidden + first.values + second.values
    launches = (LAUNCHES if rank.kernels.fused else UNFUSED_LAUNCHES) + first.launches + second.launches
    is_fused = rank.kernels.fused and architecture.norm != "layer"  # LayerNorm, GELU and biases are torch's own
    elementwise = values * rank.size * (1 if is_fused else UNFUSED_PASSES) / hardware.memory_bandwidth
    elementwise += launches * KERNEL_SECONDS + STALL_LAUNCHES * LAUNCH_SECONDS * second.stalls
    gathers = sum(hardware.gather(count, ranks, 1) for count, ranks in first.gathers + second.gathers)
    exchange = sum(hardware.all_to_all(count, ranks, 1) for count, ranks in second.exchanges)
    return LayerTime(sum(products), products[-1], 0.0, elementwise, launches * LAUNCH_SECONDS, gathers, 0.0, exchange)
