"""Megatron's DDP, which keeps a model's dp replicas equal."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from torch import nn

from distrl.runtime.engine.megatron.layers import Layer


class Replicated(DistributedDataParallel):  # type: ignore[misc]
    """With a distributed optimizer, a layer waits only for its own new weights, while later ones are on their way."""

    def __init__(self, *args: Any) -> None:
        self._gathering: list[Any] = []  # groups of buckets, in the order in which they arrive
        super().__init__(*args)
        if not self.ddp_config.overlap_param_gather:
            return
        # Megatron's hooks would start the transfers as a pass needs them, and so miss a sync or a checkpoint.
        self.disable_forward_pre_hook(param_sync=False)
        for name, module in self.module.named_modules():
            if isinstance(module, Layer) or name.endswith("embedding"):
                needed = {self.param_to_bucket_group.get(each) for each in module.parameters()}
                module.register_forward_pre_hook(partial(self._before, needed))
            elif name.endswith("final_layernorm"):  # and the head, which is not called as a module
                module.register_forward_pre_hook(partial(self._before, None))

    def start_gathering(self) -> None:
        if not self.ddp_config.overlap_param_gather:
            return
        order = {parameter: place for place, parameter in enumerate(self.module.parameters())}
        groups = self.bucket_groups + self.expert_parallel_bucket_groups
        self._gathering = sorted(groups, key=lambda group: min(order[each] for each in group.params))
        for group in self._gathering:
            group.start_param_sync()

    def finish_gathering(self, needed: set[Any] | None = None) -> None:
        for group in [each for each in self._gathering if needed is None or each in needed]:
            group.finish_param_sync(skip_next_bucket_dispatch=True)
            self._gathering.remove(group)

    def _before(self, needed: set[Any] | None, *_: Any) -> None:
        self.finish_gathering(needed)

    def _make_backward_post_hook(self, parameter: nn.Parameter) -> Callable[..., None]:
        """Megatron's own insists on a gradient, where our products have added theirs already."""

        def hook(*_: Any) -> None:
            if parameter.grad is not None:
                vars(parameter)["main_grad"].add_(parameter.grad)
                parameter.grad = None
            if self.ddp_config.overlap_grad_reduce:
                self.param_to_bucket_group[parameter].register_grad_ready(parameter, self.force_all_reduce)

        return hook
