"""Takes tokens to their experts' ranks and back. The two ways are each other's gradient, so neither needs autograd."""

from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distrl.runtime.kernels.rows import sum_rows


class Route:
    """Where one pass's tokens go in one layer. A token makes a row for each shard of each of its experts."""

    def __init__(self, experts: Tensor, config: Any, group: Any, replicated: bool) -> None:
        """`group` has the ranks that share out the experts. With `replicated`, they all have the same tokens."""
        self.experts, self._group, self._fused = experts, group, config.kernels.fused
        self._shards = shards = config.expert_tensor_parallel_size
        local, device = config.num_moe_experts // config.expert_model_parallel_size, experts.device
        self._exchanges = group.size() > 1 and not replicated
        self._has_others = group.size() > 1 and replicated
        slots = experts
        if self._has_others:  # other ranks' experts sort last, where no product reaches them
            slots = (experts - group.rank() // shards * local) % config.num_moe_experts
        elif shards > 1:
            first = experts // local * (shards * local) + experts % local
            slots = (first[:, :, None] + torch.arange(0, shards * local, local, device=device)).flatten(1)
        ordered, order = slots.flatten().sort(stable=True)
        self._order, self._sources, self._places = order, order // slots.shape[1], _inverse(order).view(slots.shape)
        if self._has_others:
            self._places.masked_fill_(slots >= local, -1)
        bounds = torch.arange(local * (group.size() if self._exchanges else 1) + 1, device=device)
        starts = torch.searchsorted(ordered, bounds, out_int32=True)
        self.ends = self._meet(starts.diff(), local) if self._exchanges else starts[1:]  # of each local expert's rows

    @cached_property
    def counts(self) -> list[int]:
        """Each local expert's rows. Unless ranks exchange them, this waits for the device."""
        ends = self.ends.tolist()
        return [end - start for start, end in zip([0, *ends], ends, strict=False)]

    def spread(self, tokens: Tensor) -> Tensor:
        """This rank's rows, expert by expert."""
        return self._there(tokens.index_select(0, self._sources))

    def collect(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows."""
        rows = self._back(rows)
        sums = rows.new_empty(len(self._places), rows.shape[1])
        sum_rows.form(self._fused)(rows, self._places, sums)
        if self._has_others:
            dist.all_reduce(sums, group=self._group)
        return sums

    def spread_weights(self, weights: Tensor) -> Tensor:
        """From one for each token and expert, to one for each row."""
        shared = self._exchanges and self._shards > 1
        return self._there(weights.flatten().index_select(0, self._order // self._shards if shared else self._order))

    def collect_weights(self, rows: Tensor) -> Tensor:
        return self._back(rows).index_select(0, self._places.flatten()).view(*self.experts.shape, -1).sum(2)

    def _meet(self, counts: Tensor, local: int) -> Tensor:
        """Learns what every rank sends. An all-to-all needs that on the host, which waits once."""
        ranks, rank = self._group.size(), self._group.rank()
        everyone = counts.new_empty(ranks * len(counts))
        dist.all_gather_into_tensor(everyone, counts, self._group)
        table = everyone.view(ranks, ranks, local)  # by sender, receiver and the receiver's expert
        known = table.cpu()
        self._sent, self._received = known[rank].sum(1).tolist(), known[:, rank].sum(1).tolist()
        self.counts = known[:, rank].sum(0).tolist()
        # Rows arrive sender by sender, and the products want them expert by expert.
        experts = torch.arange(local, dtype=torch.int32, device=counts.device).repeat(ranks)
        arrived = experts.repeat_interleave(table[:, rank].flatten(), output_size=sum(self.counts))
        self._by_expert = arrived.argsort(stable=True)
        self._by_sender = _inverse(self._by_expert)
        return table[:, rank].sum(0).cumsum(0, dtype=torch.int32)

    def _there(self, rows: Tensor) -> Tensor:
        if not self._exchanges:
            return rows
        rows = self._exchange(rows, self._sent, self._received)
        return rows.index_select(0, self._by_expert)

    def _back(self, rows: Tensor) -> Tensor:
        if not self._exchanges:
            return rows
        return self._exchange(rows.index_select(0, self._by_sender), self._received, self._sent)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows, received, sent, self._group)
        return arrived


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
