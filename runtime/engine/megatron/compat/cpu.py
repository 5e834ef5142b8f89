"""Lets Megatron-Core, which assumes CUDA, run on a CPU. Other users of torch in the process see no change."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from distrl.runtime.engine.allocator import keep_freed_memory

_CPU = torch.device("cpu")
# Megatron imports some of these only when it needs them, which would be too late to adapt them.
_MODULES = (
    "distributed",
    "models.gpt",
    "optimizer",
    "pipeline_parallel.schedules",
    "transformer.moe.router",
)


class _Proxy:
    """A module, with some of its attributes replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        setattr(self, name, value)
        return value


class _InertStream:
    """Stands for a stream and for its events: on a CPU, work is done when its call returns."""

    def wait_stream(self, other: "_InertStream") -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_InertStream":
        return self


@cache
def adapt_to_cpu() -> None:
    """Replaces the `torch` that Megatron's modules see. Patching torch itself would break transformers."""
    for name in _MODULES:
        importlib.import_module(f"megatron.core.{name}")
    keep_freed_memory()
    cuda = _Proxy(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=lambda: None,
        Stream=_InertStream,
        current_stream=_InertStream,
        stream=nullcontext,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=torch.get_rng_state,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("zeros", "ones", "empty", "tensor")}
    proxy = _Proxy(torch, cuda=cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = proxy
    _replace(
        "tensor_parallel.random",
        _get_cuda_rng_state=lambda **_: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, **_: torch.set_rng_state(state),
    )


@contextmanager
def tensors_pass_for_cuda() -> Iterator[None]:
    """Megatron calls `Tensor.cuda()` and compares `Tensor.type()` with CUDA's names, out of a proxy's reach."""
    real_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        asked_by_megatron = sys._getframe(1).f_globals["__name__"].startswith("megatron.")
        return result.replace("torch.", "torch.cuda.") if asked_by_megatron and isinstance(result, str) else result

    # Both are inherited from the C base class, so deleting ours restores them.
    replaced = {"type": cuda_type, "cuda": lambda tensor, *_, **__: tensor}
    for name, method in replaced.items():
        setattr(torch.Tensor, name, method)
    try:
        yield
    finally:
        for name in replaced:
            delattr(torch.Tensor, name)


def _replace(module: str, **attributes: Any) -> None:
    vars(sys.modules[f"megatron.core.{module}"]).update(attributes)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device=_CPU if device == "cuda" else device, **kwargs)

    return make
