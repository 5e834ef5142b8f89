"""A replica's first rank decides what each pass admits, and tells the ranks that must make the same pass."""

from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from distrl.compiler.plan.paging import in_lockstep
from distrl.compiler.plan.placement import Parallel
from distrl.runtime.generation.protocol import Request
from distrl.runtime.progress import PEER_TIMEOUT


@dataclass(frozen=True)
class Decision:
    requests: list[Request] = field(default_factory=list)
    takes_weights: bool = False
    is_done: bool = False


class Replica:
    def __init__(self, parallel: Parallel, rank: int, is_native: bool) -> None:
        """Collective."""
        self.leads, self._leader = rank % parallel.tp == 0, rank - rank % parallel.tp
        self._lockstep = is_native and in_lockstep(parallel)
        size = parallel.world if self._lockstep else parallel.tp
        self._group: Any = dist.new_subgroups(size, timeout=PEER_TIMEOUT, backend="gloo")[0] if size > 1 else None

    def agree(self, own: Decision | None) -> Decision:
        """Where replicas serve each other's experts, all take weights and stop together."""
        box: list[Any] = [own]
        if self._lockstep:
            box *= dist.get_world_size(self._group)
            dist.all_gather_object(box, own, self._group)
            leaders = list(filter(None, box))
            return Decision(
                box[self._leader].requests, any(it.takes_weights for it in leaders), all(it.is_done for it in leaders)
            )
        if self._group:
            dist.broadcast_object_list(box, self._leader, self._group)
        decision: Decision = box[0]
        return decision

    def close(self) -> None:
        if self._group:
            dist.destroy_process_group(self._group)
