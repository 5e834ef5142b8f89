"""Imports Megatron-Core without the parts that would add seconds to every process's start."""

import os
import sys
from typing import Any
from unittest.mock import patch

import torch

_HAS_GPU = torch.cuda.is_available()

# Megatron imports these wherever they are installed, for logging that we do not use. None makes an import fail.
_modules: dict[str, Any] = sys.modules
_hidden = {"wandb", "torch.utils.tensorboard"} - _modules.keys()
_modules.update(dict.fromkeys(_hidden))
try:
    # Without a GPU its kernels stay uncompiled, since `torch.compile` would need a C++ compiler.
    with patch.dict(os.environ, {} if _HAS_GPU else {"TORCHDYNAMO_DISABLE": "1"}):
        from megatron.core.jit import disable_jit_fuser
finally:
    for _name in _hidden:
        del _modules[_name]
if not _HAS_GPU:
    disable_jit_fuser()
