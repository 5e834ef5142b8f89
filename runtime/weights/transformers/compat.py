"""Some models of transformers would download kernels from the hub, and run them."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import NoReturn


def forbid_hub_kernels() -> None:
    os.environ["USE_HUB_KERNELS"] = "0"
    # Importing GPT-Neo asks for flash attention whatever that variable says.
    if find_spec("kernels"):
        vars(import_module("kernels"))["get_kernel"] = _refuse


def _refuse(repository: str, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(f"distrl runs no code from the hub, such as {repository}")
