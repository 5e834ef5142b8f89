"""The fp32 values that the optimizer updates, whichever of Megatron's optimizers has them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from distrl.runtime.weights.shards import Shard
from distrl.runtime.weights.slices import TensorSlice

MOMENTS = ("exp_avg", "exp_avg_sq")


class Master(NamedTuple):
    """Of a parameter's flattened values from `first` on. In fp32 they are the parameter's own."""

    parameter: Tensor
    first: int
    values: Tensor
    state: dict[str, Tensor]  # the moments and the `step`; empty before the first

    @property
    def moments(self) -> dict[str, Tensor]:
        """Muon has only the first."""
        return {name: self.state[name] for name in MOMENTS if name in self.state}

    @property
    def weights(self) -> Tensor:
        return self.parameter.detach().view(-1)[self.first : self.first + self.values.numel()]


def masters_of(optimizer: Any) -> Iterator[tuple[dict[str, Any], Master]]:
    """Each with its group of Adam's settings."""
    if optimizer.is_stub_optimizer:
        return
    owners = {}
    if hasattr(optimizer, "gbuf_ranges"):  # the distributed optimizer
        for parameters, shards in zip(
            optimizer.model_fp32_groups + optimizer.model_float16_groups,
            optimizer.shard_fp32_groups + optimizer.shard_fp32_from_float16_groups,
            strict=True,
        ):
            for parameter, shard in zip(parameters, shards, strict=True):
                owners[shard] = parameter, optimizer._get_model_param_range_map(parameter)["param"].start
    else:
        for parameters in getattr(optimizer, "float16_groups", ()):
            owners |= {parameter.main_param: (parameter, 0) for parameter in parameters}
    adam = optimizer.optimizer
    for group in adam.param_groups:
        for values in group["params"]:
            parameter, first = owners.get(values, (values, 0))
            yield group, Master(parameter, first, values, adam.state[values])


def slices_in(shard: Shard, master: Master, flat: Tensor) -> Iterator[tuple[TensorSlice, Tensor]]:
    """What `flat`, laid out as the master, has of the shard: the end of a row, whole rows and the start of a row."""
    width, first = master.parameter.shape[1:].numel(), master.first
    at, stop = max(first, shard.row * width), min(first + len(flat), (shard.row + shard.rows) * width)
    while at < stop:
        row, column = divmod(at, width)
        columns = min(width - column, stop - at)
        rows = (stop - at) // width if columns == width else 1
        slice_ = shard.slice.narrow(shard.transposed, row - shard.row, rows)
        values = flat[at - first : at - first + rows * columns]
        if len(slice_.shape) > 1:  # a convolution's filters have a middle axis of 1
            slice_ = slice_.narrow(0 if shard.transposed else -1, column, columns)
            values = values.view(rows, *slice_.shape[1:-1], columns)
        yield slice_, values.T if shard.transposed else values
        at += rows * columns
