"""One rank of the edge. To its caller it is an engine of the whole model, with the edge's dp and tp."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distrl.compiler.plan.edge_schedule import EDGE, served_by
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Chunk
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.edge.channel import ENTRY, EXIT, ActivationChannel, heard_by_all, outline
from distrl.runtime.edge.connection import Address, Connection, Message
from distrl.runtime.edge.side import Side, gradient_of
from distrl.runtime.engine.megatron.engine import Finish
from distrl.runtime.engine.megatron.model import Transformer, build_chunk
from distrl.runtime.engine.micro_batches import MicroBatches
from distrl.runtime.sequences import Row
from distrl.runtime.weights.table import has_scalar_head


class EdgeEngine(Side):
    def __init__(self, role: ModelRole, model: Model, seed: int, device: torch.device) -> None:
        _, part = role.parts
        # Megatron wants a layer in its settings, even where the chunks have none.
        layers = max(1, sum(chunk.layers for chunk in part.chunks))
        super().__init__(role, replace(role, parallel=part.parallel, layers=(layers,)), part, model, seed, device)
        self.served = served_by(self.dp_rank, part.parallel.dp, role.parallel.dp)
        self._packer = replace(self._packer, tp=math.lcm(part.parallel.tp, role.parallel.tp))
        self._entries: list[ActivationChannel] = []
        self._exits: list[ActivationChannel] = []
        self._cloud_norm = 0.0

    def connect(self, listeners: Mapping[tuple[int, str], Address], key: bytes) -> None:
        """`listeners` has those of all the cloud's ranks, which must be in `accept`."""
        speaks = self._groups.tp.rank() == 0
        for replica in self.served:
            for end, channels in ((ENTRY, self._entries), (EXIT, self._exits)):
                channels.append(self._channel(Connection.dial(listeners[replica, end], key) if speaks else None))

    def gradient_norm(self) -> float:
        return math.hypot(super().gradient_norm(), self._cloud_norm)

    def apply(self, norm: float, lr: float) -> bool:
        self._tell_cloud({"apply": torch.tensor([norm, lr], dtype=torch.float64)})
        return super().apply(norm, lr)

    def count_experts(self) -> None:
        """Most are in the cloud, which must not learn which tokens are targets."""

    def release(self) -> None:
        """Ends the cloud's `serve`."""
        self._tell_cloud({"release": torch.tensor(True)})

    def _build_chunks(self) -> list[tuple[Chunk, Transformer]]:
        first, last = (build_chunk(it, None, self.role, self._config, tied=False) for it in self.part.chunks)
        if self.model.shape.tied and not has_scalar_head(self.role):
            last.output_layer.weight = first.embedding.word_embeddings.weight
        return list(zip(self.part.chunks, (first, last), strict=True))

    def _reduced_modules(self) -> list[Any]:
        """As one, so that a tied weight has one gradient."""
        return [nn.ModuleList(self._modules)]

    def _run(
        self, chunks: Sequence[Any], rows: Sequence[Row], finish: Finish, backward: bool, keep_groups: bool = False
    ) -> None:
        self.check_tokens([row.tokens for row in rows], -1)
        first, last = (module.train(backward) for module in self._modules)
        batches, served = self._plan(rows, keep_groups), len(self.served)
        packs = [self._packer.pack([rows[index] for index in batch]) for batch in batches]
        for turn, entry in enumerate(self._entries):
            if entry.connection:
                all_inputs = [packed.inputs for packed in packs[turn::served]]
                entry.connection.send(outline(all_inputs) | {"backward": torch.tensor(backward)})
        sent: dict[int, Tensor] = {}
        for work, cloud_number in self._tasks(EDGE, len(batches) // served, backward):
            for turn, (entry, exit) in enumerate(zip(self._entries, self._exits, strict=True)):
                number = cloud_number * served + turn
                packed, is_last = packs[number], number == len(batches) - 1
                tokens = len(packed.inputs.positions)
                if work == "forward":
                    entry.send(output := self._forward(first, packed.inputs))
                    if backward:
                        sent[number] = output
                elif work == "turn":
                    hidden = exit.receive(tokens)
                    loss = finish(batches[number], packed, self._forward(last, packed.inputs, hidden))
                    if backward:
                        self._backward(loss, None, is_last)
                        exit.send(gradient_of(hidden))
                else:
                    self._backward(sent.pop(number), entry.receive(tokens), is_last)
        if backward:
            self._finish_gradients()
            # Every replica of the cloud tells the same norm.
            self._cloud_norm, *_ = [float(heard_by_all(it.connection, self._groups.tp)["norm"]) for it in self._entries]

    def _plan(self, rows: Sequence[Row], keep_groups: bool) -> list[list[int]]:
        """They are dealt out in turn. Every cloud replica gets as many, since they meet in collectives."""
        batches = MicroBatches(rows, self.role.micro_batch, self.role.micro_tokens, keep_groups)
        each = torch.tensor(max(1, math.ceil(len(batches) / len(self.served))), device=self.device)
        dist.all_reduce(each, dist.ReduceOp.MAX, self._groups.dp)
        return batches.spread_over(int(each) * len(self.served))

    def _tell_cloud(self, message: Message) -> None:
        for entry in self._entries:
            if entry.connection:
                entry.connection.send(message)
