"""The GPU's attention kernel: on a GPU where there is one, and else in Triton's interpreter and built for an H100."""

import os
import subprocess
import sys

import pytest
import torch

from distrl.runtime.kernels.paged_attention import TritonPagedAttention
from tests.runtime.kernels.paged_cases import SHAPES, largest_error
from tests.support.runs import ROOT

pytestmark = pytest.mark.slow
# `make` puts it beside the environment, where Megatron on a CPU does not find it.
TRITON = ROOT / ".venv/triton"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def check_numbers(device, dtypes):
    for dtype in dtypes:
        for shape in SHAPES:
            assert largest_error(TritonPagedAttention(), shape, dtype, device) < TOLERANCES[dtype], (dtype, shape)


def check_a_moved_cache(device):
    """The arguments of an earlier launch, which is all that a CUDA graph keeps, reach the new cache alone."""
    kernel, (old, new) = TritonPagedAttention(), (torch.zeros(2, 1, 16 * 16, device=device) for _ in range(2))
    recorded = kernel.view(old, 1)
    _, values = kernel.view(new, 1)
    values[0, 0] = 3
    table, positions = torch.zeros(1, 1, dtype=torch.int32, device=device), torch.ones(1, device=device).long()
    ones = torch.ones(1, 1, 16, device=device)
    assert kernel(0 * ones, ones, 5 * ones, recorded, table, positions).unique().tolist() == [4]
    assert values[0, 1].unique().tolist() == [5]
    assert not old.any()


def interpret():
    from distrl.runtime.kernels import paged_attention_triton

    for splits in (1, 4):  # a program then takes several tiles, or perhaps none
        paged_attention_triton._MOST_SPLITS = splits
        check_numbers("cpu", [torch.float32, torch.float16])  # the interpreter has no bf16
    check_a_moved_cache("cpu")


def build():
    import triton
    from triton.backends.compiler import GPUTarget

    from distrl.runtime.kernels.paged_attention_triton import attend_split, constants, join_splits, store_new

    types = dict.fromkeys(("query", "key", "value", "anchor", "output"), "*bf16")
    types |= {"parts": "*fp32", "log_totals": "*fp32", "shift": "*i64", "keys_at": "i64", "values_at": "i64"}
    types |= {"table": "*i32", "positions": "*i64", "table_stride": "i32", "scale": "fp32"}
    sizes, assembly = constants(group=7, heads=4, size=128, splits=4), ""
    for kernel in (store_new, attend_split, join_splits):
        signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, {it: sizes[it] for it in signature if it in sizes})
        assembly += triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
    assert "mma" in assembly


@pytest.mark.parametrize("job", ["interpret", "build"])
def test_without_a_gpu(job, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": str(int(job == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    program = f"import sys, torch; sys.path.append({str(TRITON)!r}); from {__name__} import {job}; {job}()"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    check_numbers("cuda", TOLERANCES)
    check_a_moved_cache("cuda")
