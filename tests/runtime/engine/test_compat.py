"""Each patch of Megatron does what it is for, and Megatron still needs it."""

import subprocess
import sys

import pytest
import torch

from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Megatron is not adapted")

PATCHES = """
import sys
import distrl.runtime.engine.megatron.compat.imports
assert not {"wandb", "torch.utils.tensorboard"} & sys.modules.keys(), "they were imported, or are still hidden"

from megatron.core import optimizer
from megatron.core.transformer.moe import moe_utils
from distrl.runtime.engine.megatron.compat.megatron import patch_megatron

assert moe_utils.HAVE_TE or not hasattr(moe_utils, "te_general_gemm"), "Megatron has mended it"
assert "USING_PYTORCH_OPTIMIZER" in vars(optimizer), "Megatron picks its Adam in another way"
optimizer.USING_PYTORCH_OPTIMIZER = False  # as it is beside Apex or Transformer Engine
patch_megatron()
assert hasattr(moe_utils, "te_general_gemm") and optimizer.USING_PYTORCH_OPTIMIZER
"""


def test_the_patches_for_every_device_in_a_new_process():
    done = subprocess.run([sys.executable, "-c", PATCHES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def adapted():
    from megatron.core.tensor_parallel import layers

    from distrl.runtime.engine.megatron.compat.cpu import adapt_to_cpu, tensors_pass_for_cuda

    adapt_to_cpu()
    assert layers.torch.zeros(1, device="cuda").is_cpu
    assert layers.torch.cuda.current_device() == torch.device("cpu")
    tensor = torch.zeros(1)
    with tensors_pass_for_cuda():
        assert tensor.cuda() is tensor
        assert tensor.type() == "torch.FloatTensor"
        assert eval("tensor.type()", {"__name__": "megatron.core", "tensor": tensor}) == "torch.cuda.FloatTensor"
    for others_use in (tensor.cuda, lambda: torch.zeros(1, device="cuda")):
        with pytest.raises((AssertionError, RuntimeError)):
            others_use()


@on_a_cpu
def test_megatron_alone_takes_the_cpu_for_a_gpu():
    run_ranks(1, adapted)
