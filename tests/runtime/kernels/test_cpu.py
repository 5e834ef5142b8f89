"""The C kernels against float64."""

import os
import subprocess
import sys

import pytest
import torch

from distrl.runtime.kernels import cpu
from distrl.runtime.kernels.matmul import linear
from distrl.runtime.kernels.paged_attention import CpuPagedAttention, PlainPagedAttention
from tests.runtime.kernels.paged_cases import SHAPES, largest_error


def test_the_kernels_build():
    assert cpu.library() is not None


def test_without_a_compiler_the_plain_kernels_run(tmp_path):
    program = (
        "import torch; from distrl.runtime.kernels import matmul, paged_attention as it\n"
        "print(type(it.paged_attention_for(torch.device('cpu'), torch.float32, 64)).__name__)\n"
        "with torch.no_grad(): print(matmul.linear(torch.ones(2, 256), torch.ones(256, 256)).unique().item())"
    )
    env = os.environ | {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    printed = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True
    ).stdout
    assert printed.split() == ["PlainPagedAttention", "256.0"]


@pytest.mark.parametrize("rows", [1, 7, 16, 33, 64, 130, 500, 700])
@pytest.mark.parametrize("shape", [(260, 576), (64, 4096), (257, 576), (260, 570)], ids=str)
def test_products(rows, shape):
    inputs, weight = torch.randn(rows, shape[1]), torch.randn(shape)
    with torch.no_grad():
        torch.testing.assert_close(
            linear(inputs, weight).double(), inputs.double() @ weight.double().T, atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("rows", [1, 77, 700])
@pytest.mark.parametrize("shape", [(263, 592), (70, 1040), (260, 570)], ids=str)
def test_a_weights_gradient_is_added_in_place(rows, shape):
    inputs, weight, gradient = torch.randn(rows, shape[1]), torch.randn(shape), torch.randn(rows, shape[0])
    weight.main_grad = torch.randn(shape)
    expected = weight.main_grad.double() + gradient.double().T @ inputs.double()
    linear(inputs, weight.requires_grad_()).backward(gradient)
    torch.testing.assert_close(weight.main_grad.double(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kernel", [PlainPagedAttention, CpuPagedAttention])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_paged_attention(kernel, shape):
    assert largest_error(kernel(), shape, torch.float32) < 1e-5
