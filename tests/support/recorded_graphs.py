"""What a CUDA graph does, on a CPU: it repeats recorded operations on the same tensors, and runs no Python."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in _READS
        return function(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten.lift_fresh.default, "a graph cannot copy from the host"
        result = operation(*args, **kwargs or {})
        # Aliases, so that the graph keeps the memory that it saw, whatever becomes of the tensors.
        self.operations.append(
            tree_map_only(torch.Tensor, torch.Tensor.detach, (operation, args, kwargs or {}, result))
        )
        return result

    def replay(self):
        for operation, args, kwargs, recorded in self.operations:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def recorded_capture():
    def capture(function):
        with HostReads() as reads, _Recorder() as recorder:
            output = function()
        assert not reads.count, "a graph cannot read the device"
        return output, recorder.replay

    return capture
