"""Times a rank's own work. A collective takes as long as its slowest member, so only code without one is timed."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from distrl.runtime.batch import even_ranges
from distrl.runtime.engine.packed import PackedBatch
from distrl.runtime.generation.native.cache import Decode, Prefill
from distrl.runtime.generation.native.graphs import Pass
from distrl.runtime.health.timings import ComputeTiming, total

if TYPE_CHECKING:
    from distrl.runtime.engine.megatron.engine import Engine
    from distrl.runtime.engine.transformers.batches import Inputs
    from distrl.runtime.engine.transformers.engine import TransformersEngine

_MOST_LAYERS = 8
_MOST_PASSES = 2000
_TIMINGS = 10


class PassTimes:
    """On a GPU it records events, and so never makes the host wait."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._now: Callable[[], Any] = _recorded_event if self._on_gpu else time.perf_counter
        self._passes: deque[tuple[list[Any], int, int, torch.Tensor]] = deque(maxlen=_MOST_PASSES)
        self._spans: list[Any] | None = None  # of the pass that is being timed
        self._times_attention = True

    def timings(self) -> list[ComputeTiming]:
        """The passes since the last reading, in a few parts, whose differences show the noise."""
        if not self._passes:
            return []
        keys = torch.stack([positions for *_, positions in self._passes]).tolist()  # this also waits for the events
        keys = keys if self._times_attention else [0] * len(keys)
        passes = [
            ComputeTiming(
                sum(self._seconds(*span) for span in spans), layers, layers * tokens, layers * (earlier + tokens)
            )
            for (spans, layers, tokens, _), earlier in zip(self._passes, keys, strict=True)
        ]
        self._passes.clear()
        return [total(passes[part.start : part.stop]) for part in even_ranges(len(passes), _TIMINGS) if part]

    def _time(self, module: Any, method: str) -> None:
        work = getattr(module, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._spans is None:
                return work(*args, **kwargs)
            start = self._now()
            result = work(*args, **kwargs)
            self._spans.append((start, self._now()))
            return result

        setattr(module, method, timed)

    def _seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._on_gpu else end - start)


class Stopwatch(PassTimes):
    """Wraps the forward passes of the Megatron engine's layers."""

    def __init__(self, engine: "Engine") -> None:
        super().__init__(engine.device)
        self._trains = engine.role.training is not None
        # A GPU decodes by replaying graphs, which run none of this code.
        self._kind = (Prefill if self._on_gpu else Decode) if engine.role.generation else PackedBatch
        sizes, self._layers = engine.part.parallel, sum(engine.role.layers)
        self._times_attention = sizes.cp == 1  # else it holds a collective
        for _, chunk in engine.chunks:
            layers = chunk.decoder.layers[:_MOST_LAYERS]
            if len(layers):
                chunk.forward = self._counted(chunk, len(layers))  # type: ignore[assignment]
            for layer in layers:
                if sizes.tp == sizes.cp == sizes.ep == sizes.expert_tp == 1:
                    self._time(layer, "forward")
                    continue
                self._time(layer.self_attention.linear_proj, "_forward_impl")  # the product before the reduction
                if self._times_attention and hasattr(layer.self_attention, "core_attention"):
                    self._time(layer.self_attention.core_attention, "forward")
                if not chunk.config.num_moe_experts:
                    self._time(*((layer.mlp, "forward") if sizes.tp == 1 else (layer.mlp.linear_fc2, "_forward_impl")))

    def whole(self, run: Pass) -> Pass:
        """Times a pass that bypasses Megatron's layers. It has no collectives."""

        def timed(tokens: torch.Tensor, positions: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
            start, hidden, end = self._now(), run(tokens, positions, table), self._now()
            self._passes.append(([(start, end)], self._layers, len(tokens), positions.sum()))
            return hidden

        return timed

    def _counted(self, chunk: Any, layers: int) -> Callable[[PackedBatch], Any]:
        forward = chunk.forward

        def counted(inputs: PackedBatch) -> Any:
            # Kinds of pass differ in cost, so a role is timed in its main kind alone.
            if chunk.training != self._trains or not isinstance(inputs, self._kind):
                return forward(inputs)
            spans = self._spans = []
            hidden = forward(inputs)
            self._spans = None
            self._passes.append((spans, layers, len(inputs.positions), inputs.positions.sum()))
            return hidden

        return counted


class LayerStopwatch(PassTimes):
    """Wraps the transformers engine's layers, inside FSDP2's collectives."""

    def __init__(self, engine: "TransformersEngine") -> None:
        super().__init__(engine.device)
        self._role, self._layers = engine.role, engine.skeleton.layers[:_MOST_LAYERS]
        for layer in self._layers:
            self._time(layer, "forward")
        engine.timed = self._pass

    @contextmanager
    def _pass(self, inputs: "Inputs") -> Iterator[None]:
        decodes = inputs.decodes if isinstance(inputs, PackedBatch) else inputs.tokens.shape[1] == 1
        is_main = decodes if self._role.generation else torch.is_grad_enabled() == (self._role.training is not None)
        spans: list[Any] = []
        self._spans = spans if is_main else None
        yield
        self._spans = None
        if spans:
            self._passes.append((spans, len(self._layers), inputs.tokens.numel(), inputs.positions.sum()))


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
