"""What must be settled before vLLM is imported."""

import os
from importlib.util import find_spec

from distrl.compiler.plan.plan import Plan
from distrl.runtime.errors import InputError


def require_vllm(plan: Plan, place: str = "here") -> None:
    users = [name for name, role in plan.model_roles.items() if role.on_vllm]
    if users and find_spec("vllm") is None:
        raise InputError(
            f"`{users[0]}` has `engine = vllm`, but vLLM is not installed {place}.\n"
            'In a clone of distrl, install it on every node with: pip install ".[run,vllm]"\n'
            f"Or sample without it: --set {users[0]}.engine=native"
        )


def choose_platform(device_type: str) -> None:
    """vLLM would choose by the machine and by its own version's name, whatever the pool's devices are."""
    os.environ["VLLM_TARGET_DEVICE"] = device_type
