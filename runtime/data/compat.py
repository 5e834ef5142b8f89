"""Spares a process that only tokenizes the import of torch."""

import os
import sys
from typing import Any


def hide_torch() -> None:
    """transformers takes seconds to import torch wherever that is installed, and its tokenizers need none of it.

    This lasts as long as the process, so it is not for one that will run the user's code.
    """
    modules: dict[str, Any] = sys.modules
    if "torch" not in modules and "transformers" not in modules:
        modules["torch"] = None
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # that torch was not found
