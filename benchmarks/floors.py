"""What the machine can do at best."""

import time

import torch

from distrl.runtime.kernels.matmul import linear, onednn_linear


def matmul_peak() -> float:
    """fp32 FLOPs a second: the best of torch's default kernel, oneDNN's and the one that the engine chooses."""
    size = 2048
    left, right = torch.randn(2, size, size)
    seconds = []
    for multiply in [torch.matmul, onednn_linear, linear] * 6:
        start = time.perf_counter()
        multiply(left, right)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
