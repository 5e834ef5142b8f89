"""The device under test."""

import torch

from distrl.compiler.plan.devices import DEVICES, UNKNOWN_GPU, match_device
from distrl.compiler.plan.kernels import kernels_for
from tests.support import ranks

IS_REAL = torch.cuda.is_available()
if IS_REAL:
    _found = torch.cuda.get_device_properties(0)
    DEVICE, CAPABILITY = match_device(_found.name, _found.total_memory) or UNKNOWN_GPU, (_found.major, _found.minor)
else:
    DEVICE, CAPABILITY = DEVICES["h100"], (9, 0)
HALF = "bf16" if CAPABILITY >= (8, 0) else "fp16"
# For a spec. One that the table lacks stands as an A100, since a spec cannot name it.
POOL = f"main.device={'a100_80g' if DEVICE is UNKNOWN_GPU else DEVICE.name}"


def on_gpu(function, *args):
    return ranks.run_ranks(1, function, *args, timeout=300 if IS_REAL else 120, simulated=not IS_REAL)[0]


def kernels(model, dtype):
    return kernels_for(CAPABILITY, model.architecture, dtype, 1)
