"""Decoding passes as CUDA graphs, one for each batch size, so that a pass costs the host one launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from distrl.compiler.plan.paging import DECODE_ROWS

# From tokens, their positions and their page table to hidden states.
Pass = Callable[[Tensor, Tensor, Tensor], Tensor]
# Runs a function once to record it. It gives the tensor that the function returned, and a way to fill that again.
Capture = Callable[[Callable[[], Tensor]], tuple[Tensor, Callable[[], None]]]


def batch_size_for(rows: int) -> int:
    """1, 2, 3, 4, 6, 8, 12 and so on: under a third of a batch is padding."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if rows <= power * 3 // 4 else power


def cuda_capture() -> Capture:
    pool = torch.cuda.graph_pool_handle()  # the graphs never run at once, so they share their activations' memory

    def capture(function: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        function()  # kernels are built and workspaces allocated outside the graph
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on calling CUDA.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            output = function()
        return output, graph.replay

    return capture


class Graphs:
    def __init__(self, new_capture: Callable[[], Capture], most_pages: int, device: torch.device) -> None:
        self._new_capture = new_capture
        self._tokens, self._positions, self._slots = torch.zeros(3, DECODE_ROWS, dtype=torch.int64, device=device)
        self._table = torch.zeros(DECODE_ROWS, most_pages, dtype=torch.int32, device=device)
        self._addresses: list[int] = []
        self._captured: dict[int, tuple[Tensor, Callable[[], None]]] = {}
        self.captures = 0

    def bind(self, tensors: list[Tensor]) -> None:
        """A graph holds the addresses of these tensors. If parking has moved any, it is captured again."""
        if (addresses := [tensor.data_ptr() for tensor in tensors]) != self._addresses:
            self._captured.clear()
            self._addresses, self._capture = addresses, self._new_capture()

    def prepare(
        self, decode: Callable[..., Tensor], table: Tensor, slots: Tensor | None, scratch: tuple[int, int]
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The pass for rows with these pages and slots, as a function of their tokens and positions."""
        rows, size = len(table), batch_size_for(len(table))
        self._positions[:size] = 0
        self._table[:size, 0], self._slots[:size] = scratch
        if size not in self._captured:  # while every row is padding, since a capture runs the pass
            inputs = self._tokens[:size], self._positions[:size], self._table[:size], self._slots[:size]
            self._captured[size] = self._capture(lambda: decode(*inputs))
            self.captures += 1
        self._table[:rows, : table.shape[1]] = table
        if slots is not None:
            self._slots[:rows] = slots
        output, replay = self._captured[size]

        def run(tokens: Tensor, positions: Tensor) -> Tensor:
            self._tokens[:rows], self._positions[:rows] = tokens, positions
            replay()
            return output[:rows]

        return run
