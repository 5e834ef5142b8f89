"""What operations cost. Each is counted from the tensors that it reads and writes."""

from dataclasses import dataclass, fields
from typing import NamedTuple

from distrl.compiler.plan.devices import KERNEL_SECONDS, LAUNCH_SECONDS, Device
from distrl.runtime.rehearsal.device.launch import Launch
from distrl.runtime.rehearsal.device.memory import Operand
from distrl.runtime.rehearsal.results import PassCost

_GATHERS = {"index": "self", "index_select": "self", "gather": "self", "embedding": "weight"}
_SCATTERS = {"index_put_": "values", "index_add_": "source", "index_copy_": "source", "scatter_": "index"}
_PRODUCTS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2")} | dict.fromkeys(("addmm", "addmm_"), ("mat1", "mat2"))
_FLASH_ROWS = 128  # its backward pass pads each sequence's fp32 gradient by this many


class Cost(NamedTuple):
    bytes: int
    flops: float = 0.0
    is_attention: bool = False
    workspace: int = 0  # bytes that the kernel allocates for itself


@dataclass
class Ledger:
    device: Device
    flops: float = 0.0
    bytes_moved: int = 0  # in the device's memory
    host_bytes: int = 0  # to and from the host
    launches: int = 0  # by the host, for which a graph's replay is one
    syncs: int = 0
    kernel_seconds: float = 0.0

    @property
    def roofline_seconds(self) -> float:
        """Kernels, launches and copies to the host are taken to overlap perfectly, and collectives to be free."""
        copies = self.host_bytes / self.device.host_bandwidth
        return max(self.kernel_seconds, self.launches * LAUNCH_SECONDS, copies)

    def add(self, launch: Launch, cost: Cost) -> None:
        wide = bool(cost.flops) and min(each.dtype.itemsize for each in launch.inputs if _is_float(each)) > 2
        rates = self.device.rates("fp32" if wide else "fp16")
        arithmetic = cost.flops / (rates.attention if cost.is_attention else rates.matmul)
        self.kernel_seconds += max(arithmetic, cost.bytes / rates.memory, KERNEL_SECONDS)
        self.flops += cost.flops
        self.bytes_moved += cost.bytes

    def less(self, other: "Ledger") -> "Ledger":
        counts = (each.name for each in fields(self) if each.name != "device")
        return Ledger(self.device, **{name: getattr(self, name) - getattr(other, name) for name in counts})

    def cost(self, passes: int = 1) -> PassCost:
        """Of each of that many equal passes."""
        return PassCost(**{each.name: getattr(self, each.name) / passes for each in fields(PassCost)})


def cost_of(launch: Launch) -> Cost:
    name, given = launch.name, launch.arguments
    written = sum(each.bytes for each in launch.outputs)
    moved = written + sum(each.bytes for each in launch.inputs)
    if name in _GATHERS:
        return Cost(moved - max(given[_GATHERS[name]].bytes - written, 0))
    if name in _SCATTERS:
        changed = given[_SCATTERS[name]]
        return Cost(moved - 2 * written + 2 * (changed.bytes if isinstance(changed, Operand) else 0))
    if name in _PRODUCTS:
        left, right = (given[each].shape for each in _PRODUCTS[name])
        return Cost(moved, 2 * left.numel() * right[-1])
    if name == "sort":
        return Cost(moved, workspace=written)  # a radix sort goes back and forth between two buffers
    if name == "_grouped_mm":
        return _grouped(given["mat2"], given["offs"])
    if name == "paged_attention":
        return _paged(launch, moved)
    if name == "latent_attention":
        return _latent(launch, moved)
    if name.startswith("_flash_attention"):
        return _flash(launch, moved)
    if name.startswith("_scaled_dot_product"):
        query, keys = given["query"].shape, given["key"].shape[2]
        seen = keys - (query[2] / 2 if given.get("is_causal") else 0)
        is_backward = name.endswith("backward")
        return Cost(moved, (10 if is_backward else 4) * query.numel() * seen, True, is_backward * 4 * query.numel())
    return Cost(moved)


def _grouped(weights: Operand, offsets: Operand) -> Cost:
    """Rows after the last offset are not touched, nor are the weights of groups without rows."""
    _, depth, width = weights.shape
    ends = offsets.values.tolist()
    rows, busy = ends[-1], len(set(ends) - {0})
    return Cost((rows * (depth + width) + busy * depth * width) * weights.dtype.itemsize, 2 * rows * depth * width)


def _paged(launch: Launch, moved: int) -> Cost:
    """Each row reads the cache up to its own position, even where rows share pages."""
    query, key, cache, positions = (launch.arguments[name] for name in ("query", "key", "keys", "positions"))
    rows = positions.shape[0]
    tokens = int((positions.values + 1).clamp(max=launch.arguments["window"] or 2**62).sum())
    cached = 2 * (tokens + rows) * key.bytes // rows
    return Cost(moved - 2 * cache.bytes + cached, 4 * tokens * query.shape[1:].numel(), True)


def _latent(launch: Launch, moved: int) -> Cost:
    query, cache, positions, output = (launch.arguments[name] for name in ("query", "cached", "positions", "output"))
    tokens, (_, heads, width) = int(positions.values.sum()) + positions.shape[0], query.shape
    read = moved - cache.bytes + tokens * width * cache.dtype.itemsize
    return Cost(read, 2 * tokens * heads * (width + output.shape[2]), True)


def _flash(launch: Launch, moved: int) -> Cost:
    query, key = launch.arguments["query"], launch.arguments["key"]
    queries, keys = (launch.arguments[name].values.diff().double() for name in ("cum_seq_q", "cum_seq_k"))
    width = query.shape[1:].numel()
    seen, window = keys - queries / 2, launch.arguments.get("window_size_left")
    flops = 4 * width * float((queries * (seen if window is None else seen.clamp(max=window + 1))).sum())
    if launch.name.endswith("forward"):
        return Cost(moved, flops, True)
    # It takes the keys' and the values' gradients for each query head, and then sums them.
    expanded = 0 if key.shape[1] == query.shape[1] else 2 * key.shape[0] * width * key.dtype.itemsize
    return Cost(moved, 2.5 * flops, True, expanded + 4 * width * (query.shape[0] + _FLASH_ROWS * len(queries)))


def _is_float(operand: Operand) -> bool:
    return operand.dtype.is_floating_point
