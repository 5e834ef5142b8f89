"""Takes every operation that torch dispatches, and does with it what a GPU would."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from distrl.compiler.plan.devices import Device
from distrl.runtime.rehearsal.device import streams, values
from distrl.runtime.rehearsal.device.collectives import Collective, no_work
from distrl.runtime.rehearsal.device.launch import Launch, mapped, names_of, written_by
from distrl.runtime.rehearsal.device.ledger import Ledger, cost_of
from distrl.runtime.rehearsal.device.memory import WHOLE, Allocation, DeviceFault, Memory, Operand, block_of

META = torch.device("meta")
on_device: Any = torch._C.TensorBase.is_meta.__get__  # type: ignore[attr-defined]

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_RESHAPES = {"_unsafe_view", "set_", "_has_compatible_shallow_copy_type"}
# The host needs values from the device in order to give their results.
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount", "equal"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WITHOUT_HOST_SCALARS = {"cat", "stack", "mm", "bmm", "addmm", "index_select", "gather", "embedding"}


class SimulatedGpu(TorchDispatchMode):
    def __init__(self, device: Device, all_values: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory, self.ledger = Memory(all_values), Ledger(device)
        self.recording: list[Launch | Collective] | None = None  # while a graph is captured
        self.inside = False  # torch's own code then sees meta tensors
        self._all_values = all_values
        self._results: dict[object, Any] = {}
        streams.on_synchronize.append(self._count_sync)

    def new_ledger(self) -> Ledger:
        """It takes what happens from now on, until the next one."""
        self.ledger = Ledger(self.ledger.device)
        return self.ledger

    def replay(self, launches: list[Launch | Collective]) -> None:
        self.ledger.launches += 1
        with _disable_current_modes():
            for launch in launches:
                self._execute(launch) if isinstance(launch, Launch) else launch.repeat()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.inside = True
        try:
            if fault := self.memory.fault:
                self.memory.fault = None
                raise DeviceFault(fault)
            return function(*args, **kwargs or {}) if _is_view(function) else self._run(function, args, kwargs or {})
        finally:
            self.inside = False

    def _run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, name = dict(zip(names_of(function), args, strict=False)) | kwargs, function._opname
        tensors = _tensors(list(given.values()))
        there = [each for each in tensors if on_device(each)]
        if (target := given.get("device")) and target.type == "cuda":
            target = given["device"] = META
        if not there and target != META:
            return self._on_host(function, given, tensors)
        if function.namespace == "c10d":
            return self._collective(function, args, tensors)
        if name == "_to_copy" and target and (target == META) != bool(there):
            source = given["self"]
            copy = torch.empty_like(source, dtype=given.get("dtype"), device=target, requires_grad=False)
            return self._transfer(copy, source, given.get("non_blocking", False))
        if name == "copy_" and len(there) == 1 and (given["src"].dim() or there[0] is given["src"]):
            return self._transfer(given["self"], given["src"], given.get("non_blocking", False))
        if len(there) < len(tensors):
            self._check_host_arguments(name, given, tensors)
        arguments = {key: mapped(value, Tensor, self._operand) for key, value in given.items()}
        if _needs_values(function, given):
            streams.current().synchronize()
            return mapped(_as_list(values.on_the_cpu(function, arguments)), Tensor, self._placed)
        result = self._allocate(function, given)
        made = [] if written_by(function) else result if isinstance(result, tuple | list) else [result]
        results = [self.memory.operand(each) if isinstance(each, Tensor) else None for each in made]
        launch = Launch(function, arguments, results)
        if name not in _ALLOCATIONS and any(each.shape.numel() for each in launch.outputs):
            self.ledger.launches += 1
            self._execute(launch) if self.recording is None else self.recording.append(launch)
        return result

    def _execute(self, launch: Launch) -> None:
        _touch(launch.inputs, launch.outputs, launch.name)
        cost = cost_of(launch)
        self.ledger.add(launch, cost)
        self.memory.borrow(cost.workspace)
        values.fill_in(launch)

    def _allocate(self, function: Any, given: dict[str, Any]) -> Any:
        """Meta kernels are slow Python and layers repeat, so their results are remembered."""
        if written := written_by(function):
            if function._opname.endswith("_") or function.namespace == "distrl":
                return given[written[0]] if function._schema.returns else None
            return values.call(function, given)
        key = function, *(_signature(value) for value in given.values()), *given
        if (known := self._results.get(key)) is None:
            result = _as_list(values.call(function, given))
            known = self._results[key] = mapped(result, Tensor, lambda it: (it.shape, it.stride(), it.dtype))
        result = mapped(known, tuple, lambda it: torch.empty_strided(it[0], it[1], dtype=it[2], device=META))
        return tuple(result) if len(function._schema.returns) > 1 else result

    def _transfer(self, target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
        """Only a copy from or to pinned memory lets the host go on."""
        if self.recording is not None:
            raise DeviceFault("a CUDA graph cannot hold a copy between the host and the device")
        is_upload = on_device(target)
        host, there = (source, self.memory.operand(target)) if is_upload else (target, self.memory.operand(source))
        pinned = block_of(host.untyped_storage())
        here = [Operand(pinned, 0, host.dtype, host.shape, host.stride(), int(host.storage_offset()))] if pinned else []
        _touch(here if is_upload else [there], [there] if is_upload else here, "copy_")
        self.ledger.launches += 1
        self.ledger.host_bytes += there.bytes
        if not (non_blocking and pinned):
            streams.current().synchronize()
        if there.block.values is not None:
            there.values.copy_(host) if is_upload else host.copy_(there.values)
        elif not is_upload and not pinned:
            host.copy_(values.guess(there))
        return target

    def _on_host(self, function: Any, given: dict[str, Any], tensors: list[Tensor]) -> Any:
        written = _tensors([given.get(name) for name in written_by(function)])
        for tensor in tensors:
            block = block_of(tensor.untyped_storage()) if tensor.layout == torch.strided else None
            if block and not block.is_settled_for(streams.HOST, any(tensor is each for each in written)):
                raise DeviceFault(f"the host's `{function._opname}` uses pinned memory while a copy may be under way")
        pinned = given.pop("pin_memory", False)
        if pinned and "size" in given and not self._all_values:  # a cluster's host has far more memory than this one
            result = torch.zeros((), dtype=given.get("dtype")).expand(given["size"])
        else:
            result = values.call(function, given)
        if pinned:
            vars(result.untyped_storage())["block"] = Allocation()
        return result

    def _collective(self, function: Any, args: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        if not all(on_device(each) and each.is_contiguous() for each in tensors):
            raise DeviceFault(f"`{function._opname}` needs all its tensors on the device, and contiguous")
        arguments = [mapped(each, Tensor, self._operand) for each in args]
        self.ledger.launches += self.recording is None
        collective = Collective(function, arguments, self._all_values)
        if self.recording is not None:
            self.recording.append(collective)
        work = collective.start() if self.recording is None else no_work()
        return (args[0], work) if len(function._schema.returns) == 2 else work

    def _check_host_arguments(self, name: str, given: dict[str, Any], tensors: list[Tensor]) -> None:
        indices = given["indices"] if name in _INDEXING and on_device(given["self"]) else []
        for tensor in (each for each in tensors if not on_device(each)):
            if any(tensor is each for each in indices):
                streams.current().synchronize()  # they are uploaded from pageable memory
            elif tensor.dim() or name in _WITHOUT_HOST_SCALARS or (name.endswith("_") and tensor is tensors[0]):
                raise DeviceFault(f"expected all tensors of `{name}` to be on one device, but found cuda:0 and cpu")

    def _operand(self, tensor: Tensor) -> Operand | Tensor:
        return self.memory.operand(tensor) if on_device(tensor) else tensor

    def _placed(self, known: Tensor) -> Tensor:
        tensor = torch.empty_like(known, device=META)
        if (operand := self.memory.operand(tensor)).block.values is not None:
            operand.values.copy_(known)
        return tensor

    def _count_sync(self) -> None:
        if self.recording is not None:
            raise DeviceFault("a CUDA graph cannot hold a wait for the device")
        self.ledger.syncs += 1


def _touch(read: list[Operand], written: list[Operand], name: str) -> None:
    stream = streams.current()
    tick = stream.tick()
    for operands, writing in ((read, False), (written, True)):
        for operand in operands:
            span = WHOLE if stream is streams.DEFAULT else operand.span  # it has most of the work, so this is quicker
            if not operand.block.is_settled_for(stream, writing, span):
                raise DeviceFault(f"`{name}` uses memory that another stream may still be using")
            operand.block.use(stream, tick, writing, span)


@cache
def _is_view(function: Any) -> bool:
    return bool(function.is_view or function._opname in _RESHAPES or torch.Tag.inplace_view in function.tags)


def _needs_values(function: Any, given: dict[str, Any]) -> bool:
    name = function._opname
    if name == "index":
        return any(each is not None and each.dtype == torch.bool for each in given["indices"])
    return name in _READS or (name == "repeat_interleave" and given.get("output_size") is None)


def _tensors(values: list[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list):
            found += _tensors(value)
    return found


def _as_list(result: Any) -> Any:
    return list(result) if isinstance(result, tuple) else result


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list) else (value, type(value))
