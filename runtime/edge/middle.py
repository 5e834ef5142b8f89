"""One rank of the cloud. It never has a row: it does what the edge tells it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Chunk
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.edge.channel import ENTRY, EXIT, batch_without_tokens, heard_by_all, outlined_spans
from distrl.runtime.edge.connection import Address, Connection, Listener
from distrl.runtime.edge.side import Side, gradient_of
from distrl.runtime.engine.megatron.model import Transformer, build_chunk
from distrl.runtime.kernels.spans import AttentionMetadata


class CloudEngine(Side):
    def __init__(self, role: ModelRole, model: Model, seed: int, device: torch.device) -> None:
        super().__init__(role, role, role.parts[0], model, seed, device)
        self._stage: int = self._groups.pp.rank()
        self._ends = [end for end, stage in ((ENTRY, 0), (EXIT, self._stages - 1)) if stage == self._stage]
        self._listeners: dict[str, Listener] = {}

    def listen(self, host: str, key: bytes) -> dict[tuple[int, str], Address]:
        if self._groups.tp.rank() == 0:
            self._listeners = {end: Listener(host, key) for end in self._ends}
        return {(self.dp_rank, end): listener.address for end, listener in self._listeners.items()}

    def accept(self) -> None:
        connections = {end: listener.accept() for end, listener in self._listeners.items()}
        self._orders: Connection | None = connections.get(ENTRY)
        # Each direction has a group of its own, since NCCL would make two crossing sends wait for each other.
        pp, world = self._groups.pp, dist.group.WORLD
        self._before = self._channel(connections.get(ENTRY)) if ENTRY in self._ends else self._neighbour(-1, world, pp)
        self._after = self._channel(connections.get(EXIT)) if EXIT in self._ends else self._neighbour(1, pp, world)

    def serve(self) -> None:
        """Until the edge's `release`."""
        while "release" not in (message := heard_by_all(self._orders, self._groups.mp)):
            if "apply" in message:
                self.apply(*message["apply"].tolist())
                continue
            backward = bool(message["backward"])
            with self.active(), torch.set_grad_enabled(backward):
                self._pass(outlined_spans(message), backward)

    def _build_chunks(self) -> list[tuple[Chunk, Transformer]]:
        # Megatron would look for a tied weight on the first and the last stage.
        chunk = self.part.chunks[self._groups.pp.rank()]
        return [(chunk, build_chunk(chunk, None, self.role, self._config, tied=False))]

    def _pass(self, batches: list[list[AttentionMetadata]], backward: bool) -> None:
        module = self._modules[0].train(backward)
        if backward:
            self._trained().zero_gradients()
        held: dict[int, tuple[Tensor, Tensor]] = {}
        for work, number in self._tasks(self._stage, len(batches), backward):
            tokens = sum(span.length for span in batches[number])
            if work == "forward":
                inputs = batch_without_tokens(batches[number], self.rope, self.device)
                hidden = self._before.receive(tokens)
                self._after.send(output := self._forward(module, inputs, hidden))
                if backward:
                    held[number] = hidden, output
            else:
                hidden, output = held.pop(number)
                self._backward(output, self._after.receive(tokens), last=number == len(batches) - 1)
                self._before.send(gradient_of(hidden))
        for neighbour in (self._before, self._after):
            if isinstance(neighbour, _Neighbour):
                neighbour.wait()
        if backward:
            self._finish_gradients()
            norm = self.gradient_norm()
            if self._orders:
                self._orders.send({"norm": torch.tensor(norm, dtype=torch.float64)})

    def _neighbour(self, step: int, sending: Any, receiving: Any) -> "_Neighbour":
        rank = dist.get_global_rank(self._groups.pp, self._stage + step)
        neighbour = _Neighbour(rank, sending, receiving, self._like, self._groups.tp.size())
        # NCCL connects at the first use, and blocks until both have come. In a pass a send must never wait.
        greeting = self._like.view(1, 1, -1)
        if step > 0:
            neighbour.send(greeting)
        neighbour.receive(self._groups.tp.size())
        if step < 0:
            neighbour.send(greeting)
        neighbour.wait()
        return neighbour


class _Neighbour:
    """The same tp rank of the next stage, or of the one before."""

    def __init__(self, rank: int, sending: Any, receiving: Any, like: Tensor, tp: int) -> None:
        self._rank, self._sending, self._receiving, self._like, self._tp = rank, sending, receiving, like, tp
        self._sends: list[Any] = []

    def send(self, share: Tensor) -> None:
        self._sends = [work for work in self._sends if not work.is_completed()]
        self._sends.append(dist.isend(share.detach().contiguous(), self._rank, self._sending))

    def receive(self, tokens: int) -> Tensor:
        share = self._like.new_empty(tokens // self._tp, 1, len(self._like))
        dist.recv(share, self._rank, self._receiving)
        return share

    def wait(self) -> None:
        while self._sends:
            self._sends.pop(0).wait()
