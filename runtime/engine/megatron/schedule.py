"""The order in which micro-batches pass through a role's stages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from distrl.runtime.workers.spans import is_recording, span

# Runs a chunk on the micro-batch of that number. A chunk with the head gives the loss, and any other its activations.
Forward = Callable[[Any, int], Tensor]


class Schedule(Protocol):
    @property
    def multiple(self) -> int:
        """The number of micro-batches must be a multiple of this."""

    def run(self, chunks: Sequence[Any], forward: Forward, lengths: Sequence[int], backward: bool) -> None:
        """`lengths` has, for each micro-batch, the tokens in the activations that this rank sends and receives."""


class MegatronSchedule:
    """One micro-batch after another, 1F1B or interleaved 1F1B, as the layout has it."""

    def __init__(self, config: Any, groups: Any) -> None:
        self._config, self._groups = config, groups
        self.multiple: int = groups.pp.size() if config.virtual_pipeline_model_parallel_size else 1

    def run(self, chunks: Sequence[Any], forward: Forward, lengths: Sequence[int], backward: bool) -> None:
        def step(numbers: Iterator[int], chunk: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            return forward(chunk, next(numbers)), lambda loss: (loss, 0, None)

        self._config.timers = _Timers() if is_recording() else None
        pipelined = self._groups.pp.size() > 1
        get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=[iter(range(len(lengths))) for _ in chunks],
            model=list(chunks),
            num_microbatches=len(lengths),
            seq_length=max(lengths),
            micro_batch_size=1,
            forward_only=not backward,
            p2p_communicator=_Links(self._groups.pp, self._config, lengths, len(chunks)) if pipelined else None,
            pg_collection=self._groups,
        )


class _Timer:
    def __init__(self, name: str | None) -> None:
        self._name, self._open = name, ExitStack()

    def start(self, barrier: bool = False) -> None:
        if self._name:
            self._open.enter_context(span(self._name))

    def stop(self, barrier: bool = False) -> None:
        self._open.close()


class _Timers:
    """In the place of Megatron's, which would wait for the device. Its schedules call the backward pass themselves."""

    def __init__(self) -> None:
        self._timers = {"backward-compute": _Timer("backward"), "all-grads-sync": _Timer("reduce gradients")}

    def __call__(self, name: str, log_level: int | None = None) -> _Timer:
        return self._timers.get(name) or _Timer(None)


class _Links(P2PCommunicator):  # type: ignore[misc]
    """Knows each message's shape. Megatron's own exchange of shapes can deadlock an interleaved pipeline."""

    def __init__(self, group: Any, config: Any, lengths: Sequence[int], chunks: int) -> None:
        super().__init__(group, config)
        stages, rank = group.size(), group.rank()

        def arrivals(receivers: int) -> Iterator[list[int]]:
            # Micro-batches travel in waves of one for each stage, and a wave visits a rank's chunks in turn.
            for start in range(0, len(lengths), stages):
                for length in list(lengths[start : start + stages]) * receivers:
                    yield [length, 1, config.hidden_size]

        self._activations = arrivals(chunks - (rank == 0))
        self._gradients = arrivals(chunks - (rank == stages - 1))

    def _communicate_shapes(
        self, send_next: Tensor | None, send_prev: Tensor | None, recv_prev: bool, recv_next: bool
    ) -> tuple[list[int] | None, list[int] | None]:
        return next(self._activations) if recv_prev else None, next(self._gradients) if recv_next else None
