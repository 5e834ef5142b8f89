"""The changes to Megatron-Core that every device needs."""

from megatron.core import optimizer
from megatron.core.transformer.moe import moe_utils


def patch_megatron() -> None:
    # The router reads this name, which Megatron defines only when Transformer Engine is installed.
    vars(moe_utils).setdefault("te_general_gemm", None)
    # Apex's and Transformer Engine's Adam would ignore the `grad_scale` that clips.
    optimizer.USING_PYTORCH_OPTIMIZER = True
