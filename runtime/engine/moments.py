"""An optimizer's master weights and Adam moments as slices of canonical tensors, whichever kind it is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from distrl.runtime.engine.holding import parameters_of
from distrl.runtime.weights.slices import TensorSlice, Views
from distrl.runtime.weights.table import Shard

if TYPE_CHECKING:
    from distrl.runtime.engine.engine import Engine

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class _Master:
    """The fp32 values that Adam updates: a parameter's flattened ones from `first` on."""

    values: torch.Tensor
    first: int
    state: dict[str, torch.Tensor]


class OptimizerState:
    def __init__(self, engine: "Engine") -> None:
        optimizers = engine.optimizer.chained_optimizers
        self._parameters = parameters_of(engine)
        offloaded = engine.role.training is not None and "optimizer" in engine.role.training.offload
        home = torch.device("cpu") if offloaded else engine.device
        self._masters = {parameter: master for each in optimizers for parameter, master in _masters(each, home)}
        scalers = (getattr(each, "grad_scaler", None) for each in optimizers)
        self._scalers = [scaler for scaler in scalers if scaler is not None]

    def views(self, shards: list[Shard]) -> Views:
        """Views, under a tensor's own name for its master and under `optimizer.MOMENT.NAME` for its moments."""
        views = []
        for shard in shards:
            parameter = self._parameters[shard.chunk, shard.parameter]
            if (master := self._masters.get(parameter)) is None:
                continue
            kinds = {"": master.values} | {f"optimizer.{moment}.": master.state[moment] for moment in MOMENTS}
            for prefix, values in kinds.items():
                flat = values.detach().view(-1)
                for slice_, held in _slices(shard, parameter[0].numel(), flat, master.first):
                    views.append((replace(slice_, name=prefix + slice_.name), held))
        return views

    def counters(self) -> dict[str, Any]:
        """Empty on a rank that updates nothing."""
        if not self._masters:
            return {}
        scale = {key: float(value) for scaler in self._scalers for key, value in scaler.state_dict().items()}
        return {"updates": int(next(iter(self._masters.values())).state["step"]), "loss_scale": scale}

    def set_counters(self, counters: dict[str, Any]) -> None:
        for master in self._masters.values():
            master.state["step"].fill_(counters["updates"])
        if scale := counters["loss_scale"]:
            trackers = {key: int(value) for key, value in scale.items() if key != "scale"}
            for scaler in self._scalers:
                scaler.load_state_dict(trackers | {"scale": torch.tensor([scale["scale"]])})


def _masters(optimizer: Any, home: torch.device) -> Iterator[tuple[torch.Tensor, _Master]]:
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
            state = adam.state[values]
            if not state:
                # As AdamW would at its first step. Each parameter needs a count of its own, since each adds to it.
                state["step"] = torch.zeros((), device=home)
                state |= {moment: torch.zeros_like(values, device=home) for moment in MOMENTS}
            parameter, first = owners.get(values, (values, 0))
            yield parameter, _Master(values, first, state)


def _slices(shard: Shard, width: int, flat: torch.Tensor, first: int) -> Iterator[tuple[TensorSlice, torch.Tensor]]:
    """What `flat` has of the shard: at most the end of a row, some whole rows and the start of a row."""
    at, stop = max(first, shard.row * width), min(first + len(flat), (shard.row + shard.rows) * width)
    while at < stop:
        row, column = divmod(at, width)
        columns = min(width - column, stop - at)
        rows = (stop - at) // width if columns == width else 1
        slice_ = shard.slice.narrow(shard.transposed, row - shard.row, rows)
        values = flat[at - first : at - first + rows * columns]
        if len(slice_.shape) == 2:
            slice_, values = slice_.narrow(not shard.transposed, column, columns), values.view(rows, columns)
        yield slice_, values.T if shard.transposed else values
        at += rows * columns
