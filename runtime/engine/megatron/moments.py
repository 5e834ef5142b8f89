"""An optimizer's master weights and moments as slices of canonical tensors, whichever kind it is."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from distrl.runtime.engine.megatron.holding import Holder, parameters_of
from distrl.runtime.engine.megatron.masters import slices_in
from distrl.runtime.weights.shards import Shard
from distrl.runtime.weights.slices import Views


class OptimizerState:
    def __init__(self, engine: Holder) -> None:
        self._parameters, self._masters = parameters_of(engine), engine.masters()
        scalers = (getattr(each, "grad_scaler", None) for each in engine.optimizer.chained_optimizers)
        self._scalers = [scaler for scaler in scalers if scaler is not None]

    def views(self, shards: list[Shard]) -> Views:
        """Views, under a tensor's own name for its master and under `optimizer.MOMENT.NAME` for its moments."""
        by_parameter = defaultdict(list)
        for master in self._masters:
            by_parameter[master.parameter].append(master)
        views = []
        for shard in shards:
            parameter = self._parameters[shard.chunk, shard.parameter]
            for master in by_parameter[parameter]:
                kinds = {"": master.values} | {f"optimizer.{moment}.": it for moment, it in master.moments.items()}
                for prefix, values in kinds.items():
                    for slice_, held in slices_in(shard, master, values.detach().view(-1)):
                        views.append((replace(slice_, name=prefix + slice_.name), held))
        return views

    def counters(self) -> dict[str, Any]:
        """Empty on a rank that updates nothing."""
        if not self._masters:
            return {}
        scale = {key: float(value) for scaler in self._scalers for key, value in scaler.state_dict().items()}
        return {"updates": int(self._masters[0].state["step"]), "loss_scale": scale}

    def set_counters(self, counters: dict[str, Any]) -> None:
        for master in self._masters:
            master.state["step"].fill_(counters["updates"])
        if scale := counters["loss_scale"]:
            trackers = {key: int(value) for key, value in scale.items() if key != "scale"}
            for scaler in self._scalers:
                scaler.load_state_dict(trackers | {"scale": torch.tensor([scale["scale"]])})
