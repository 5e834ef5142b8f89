"""A role's own copy of Megatron's globals, so that roles with different layouts can share a process."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import moe_utils

from distrl.compiler.plan.placement import Part
from distrl.runtime.engine.megatron.compat.cpu import adapt_to_cpu, tensors_pass_for_cuda
from distrl.runtime.engine.megatron.compat.megatron import patch_megatron
from distrl.runtime.errors import RunError
from distrl.runtime.progress import PEER_TIMEOUT

_Globals = dict[tuple[Any, str], Any]
_BLANK: _Globals = {
    **{(parallel_state, name): value for name, value in vars(parallel_state).items() if value in (None, {})},
    (megatron_random, "_CUDA_RNG_STATE_TRACKER"): None,
    (megatron_random, "_CUDA_RNG_STATE_TRACKER_INITIALIZED"): False,
    (moe_utils, "_MOE_LAYER_WISE_LOGGING_TRACKER"): {},
}
_entered: list["MegatronState"] = []


class MegatronState:
    """Passing process groups around is not enough: parts of Megatron still read `parallel_state`."""

    def __init__(self, part: Part, seed: int, device: torch.device) -> None:
        parallel = part.parallel
        if dist.get_world_size() != parallel.world:
            raise RunError(f"the layout has {parallel.world} ranks, but {dist.get_world_size()} processes were started")
        patch_megatron()
        if device.type == "cpu":
            adapt_to_cpu()
        else:
            torch.cuda.set_device(device)
            torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every new length
        self._device = device
        self._globals = {key: copy.copy(value) for key, value in _BLANK.items()}
        with self.active():
            parallel_state.initialize_model_parallel(
                tensor_model_parallel_size=parallel.tp,
                pipeline_model_parallel_size=parallel.pp,
                virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
                context_parallel_size=parallel.cp,
                expert_model_parallel_size=parallel.ep,
                expert_tensor_parallel_size=parallel.expert_tp,
                distributed_timeout_minutes=int(PEER_TIMEOUT.total_seconds()) // 60,
            )
            self.groups = ProcessGroupCollection.use_mpu_process_groups()
            # Only dropout draws from these, and replicas should not drop the same units.
            megatron_random.model_parallel_cuda_manual_seed((seed + 10_007 * dist.get_rank()) % 2**62)
        self._check_groups(part)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Swaps this role's globals in. Outside, they are blank, so that a stray use fails at once."""
        if _entered and _entered[-1] is self:
            yield
            return
        with ExitStack() as stack:
            if not _entered:
                # Megatron's small compiled functions would be compiled again for every new length.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                if self._device.type == "cpu":
                    stack.enter_context(tensors_pass_for_cuda())
            outer = _swap(self._globals)
            _entered.append(self)
            try:
                yield
            finally:
                _entered.pop()
                self._globals = _swap(outer)

    def close(self) -> None:
        for group in self._globals[parallel_state, "_global_process_group_list"] or ():
            if group is not None:
                dist.destroy_process_group(group)
        self._globals = dict(_BLANK)

    def _check_groups(self, part: Part) -> None:
        for axis in ("tp", "pp", "dp", "cp", "ep"):
            actual = tuple(dist.get_process_group_ranks(getattr(self.groups, axis)))
            if actual not in getattr(part.groups, axis):
                raise RunError(f"Megatron made the {axis} group {list(actual)}, which the plan does not have")


def _swap(values: _Globals) -> _Globals:
    previous = {(module, name): getattr(module, name) for module, name in values}
    for (module, name), value in values.items():
        setattr(module, name, value)
    return previous
