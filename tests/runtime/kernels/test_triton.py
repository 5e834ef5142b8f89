"""The Triton kernels without a GPU: run in Triton's interpreter, and built for an H100. tests/gpu runs them on one."""

import os
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch

from distrl.runtime.kernels.operator import OPERATORS
from distrl.runtime.kernels.paged_attention import TritonPagedAttention
from distrl.runtime.rehearsal.device.launch import Launch, names_of
from distrl.runtime.rehearsal.device.ledger import cost_of
from distrl.runtime.rehearsal.device.memory import Allocation, Operand
from tests.runtime.kernels.cases import TOLERANCES, TRITON, largest_error
from tests.support.runs import ROOT

pytestmark = pytest.mark.slow
# `make` puts it beside the environment, where Megatron on a CPU does not find it.
TRITON_FOLDER = ROOT / ".venv/triton"


def with_triton(launch=lambda operator, *args: operator.triton(*args)):
    """Gives the names of the operators that have been called since."""
    called = set()
    for name, operator in OPERATORS.items():
        operator.on_cpu = lambda *args, name=name, operator=operator: called.add(name) or launch(operator, *args)
    return called


def interpret():
    from distrl.runtime.kernels.gpu import paged_attention

    called = with_triton()
    for dtype, splits in [(torch.float32, 1), (torch.float16, 4)]:  # the interpreter has no bf16
        paged_attention._MOST_SPLITS = splits  # a program then takes several tiles, or perhaps none
        for case in TRITON:
            assert (error := largest_error(case, dtype, "cpu")) < TOLERANCES[dtype], (case, dtype, error)
    assert called == OPERATORS.keys()
    follow_a_moved_cache()


def follow_a_moved_cache():
    """The arguments of an earlier launch, which is all that a CUDA graph keeps, reach the new cache alone."""
    kernel, (old, new) = TritonPagedAttention(), (torch.zeros(2, 1, 16 * 16) for _ in range(2))
    recorded = kernel.view(old, 1)
    _, values = kernel.view(new, 1)
    values[0, 0] = 3
    table, positions, ones = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1).long(), torch.ones(1, 1, 16)
    assert kernel(0 * ones, ones, 5 * ones, recorded, table, positions).unique().tolist() == [4]
    assert values[0, 1].unique().tolist() == [5]
    assert not old.any()


def count():
    """The ledger's bytes for each launch are what the kernel really loads from and stores to its arguments.

    They are a little more where it leaves a part of one alone.
    """
    from triton.runtime.interpreter import InterpreterBuilder

    touched = {"load": {}, "store": {}}

    def watched(kind, access):
        def method(builder, pointers, *rest):
            mask = np.broadcast_to(rest[kind == "store"].data.astype(bool), pointers.data.shape)
            size = pointers.get_element_ty().primitive_bitwidth // 8
            touched[kind].update(dict.fromkeys(pointers.data[mask].tolist(), size))
            return access(builder, pointers, *rest)

        return method

    def operand(value):
        if not isinstance(value, torch.Tensor):
            return value
        block = Allocation(values=torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()))
        return Operand(block, 0, value.dtype, value.shape, value.stride(), value.storage_offset())

    def launch(operator, *args):
        for accesses in touched.values():
            accesses.clear()
        operator.triton(*args)
        storages = [each.untyped_storage() for each in args if isinstance(each, torch.Tensor)]
        spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
        real = sum(size for it in touched.values() for at, size in it.items() if any(at in span for span in spans))
        arguments = dict(zip(names_of(operator.dispatched), map(operand, args), strict=True))
        counted = cost_of(Launch(operator.dispatched, arguments, [])).bytes
        assert real <= counted <= 1.1 * real, (operator.plain.__name__, counted, real)

    for kind in touched:
        name = f"create_masked_{kind}"
        setattr(InterpreterBuilder, name, watched(kind, getattr(InterpreterBuilder, name)))
    called = with_triton(launch)
    for case in TRITON:
        largest_error(case, torch.float16, "cpu")
    assert called == OPERATORS.keys()


def build():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    assembly = {}

    def compile_instead(kernel, *args, grid, warmup, num_warps=4, **named):
        given = dict(zip(kernel.arg_names, args, strict=False)) | named
        fixed = {it.name: given[it.name] for it in kernel.params if it.is_constexpr or given[it.name] is None}
        signature = {name: "constexpr" if name in fixed else mangle_type(given[name]) for name in kernel.arg_names}
        source, target = triton.compiler.ASTSource(kernel, signature, fixed), GPUTarget("cuda", 90, 32)
        built = triton.compile(source, target=target, options={"num_warps": num_warps})
        assert built.asm["cubin"]
        assembly[kernel.fn.__name__] = built.asm["ptx"]

    called = with_triton()
    with (
        patch.object(JITFunction, "run", compile_instead),
        patch("tests.runtime.kernels.paged_cases.SHAPES", [(4, 7, 128)]),
    ):
        for case in TRITON:
            largest_error(case, torch.bfloat16, "cpu")
    assert called == OPERATORS.keys()
    assert "mma" in assembly["attend_split"]


@pytest.mark.parametrize("job", ["interpret", "count", "build"])
def test_without_a_gpu(job, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": str(int(job != "build")), "TRITON_CACHE_DIR": str(tmp_path)}
    program = f"import sys, {__name__} as it; sys.path.append({str(TRITON_FOLDER)!r}); it.{job}()"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
