"""distrl's engine on one device, without Ray."""

from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig

from distrl.compiler.families.registry import read_config
from distrl.compiler.layout.parts import with_parts
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.engine.megatron.engine import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def start_engine(source: str, kind: str, **settings: Any) -> Engine:
    if not dist.is_initialized():
        backend = "nccl" if DEVICE.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    architecture = read_config(AutoConfig.from_pretrained(source).to_dict())
    fixed = {
        "model": "model",
        "dtype": "fp32",
        "parameters": 0,
        "processes": "main",
        "layers": (architecture.shape.layers,),
    }
    role = ModelRole(kind=kind, parallel=Parallel(), **fixed, **settings)
    return Engine(with_parts(kind, role), Model(architecture=architecture, source=source), 0, DEVICE)
