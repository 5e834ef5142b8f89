"""All that crosses the link. The first tp rank of a stage speaks for the others, so the sides' tp may differ."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distrl.runtime.edge.connection import Connection, Message
from distrl.runtime.engine.packed import PackedRows
from distrl.runtime.engine.rope import Rotary
from distrl.runtime.kernels.spans import AttentionMetadata

# Each cloud replica has a connection at its first stage, which also carries orders, and one at its last.
ENTRY, EXIT = "entry", "exit"


class ActivationChannel:
    """Carries hidden states and their gradients, of which each tp rank has a share of the tokens."""

    def __init__(self, connection: Connection | None, tp_group: Any, like: Tensor) -> None:
        """`like` has the width, the dtype and the device of a hidden state."""
        self.connection, self._group, self._like = connection, tp_group, like

    def send(self, share: Tensor) -> None:
        whole = share = share.detach().contiguous()
        if (ranks := self._group.size()) > 1:
            whole = share.new_empty(ranks * len(share), *share.shape[1:])
            dist.gather(share, list(whole.chunk(ranks)) if self.connection else None, group=self._group, group_dst=0)
        if self.connection:
            self.connection.send({"hidden": whole})

    def receive(self, tokens: int) -> Tensor:
        ranks = self._group.size()
        shares = (
            list(self.connection.receive()["hidden"].to(self._like.device).chunk(ranks)) if self.connection else None
        )
        if shares and ranks == 1:
            return shares[0].detach()
        share = self._like.new_empty(tokens // ranks, 1, len(self._like))
        dist.scatter(share, shares, group=self._group, group_src=0)
        return share

    def close(self) -> None:
        if self.connection:
            self.connection.close()


def heard_by_all(connection: Connection | None, group: Any) -> Message:
    """The next message, on every rank of a group whose first rank has the connection."""
    box = [connection.receive() if connection else {}]
    if group.size() > 1:
        dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def outline(all_inputs: Sequence[PackedRows]) -> Message:
    """Who attends to whom in each micro-batch, which follows from lengths and holds no token."""
    spans = [(number, span) for number, inputs in enumerate(all_inputs) for span in inputs.spans]
    return {
        "spans": torch.tensor([(number, span.start, span.length, len(span.keys)) for number, span in spans]),
        "keys": torch.from_numpy(np.concatenate([span.keys for _, span in spans])),
    }


def outlined_spans(message: Message) -> list[list[AttentionMetadata]]:
    sizes = message["spans"]
    batches: list[list[AttentionMetadata]] = [[] for _ in range(int(sizes[-1, 0]) + 1)]
    every_keys = message["keys"].split(sizes[:, 3].tolist())
    for (number, start, length, _), keys in zip(sizes.tolist(), every_keys, strict=True):
        batches[number].append(AttentionMetadata(start, length, keys.numpy()))
    return batches


def batch_without_tokens(spans: Sequence[AttentionMetadata], rope: Rotary | None, device: torch.device) -> PackedRows:
    positions = torch.cat([span.earlier + torch.arange(span.length) for span in spans]).to(device)
    return PackedRows(torch.zeros_like(positions), positions, rope, spans)
