"""Each contender runs in a fresh process, so that none gets another's tuning or its leftovers."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar
from unittest.mock import patch

from distrl.runtime.workers.allocator import allocator_environment

Result = TypeVar("Result")


def apart(function: Callable[..., Result], *arguments: Any, as_worker: bool = False) -> Result:
    """With `as_worker`, the process has the allocator's settings that distrl gives its workers."""
    with (
        patch.dict(os.environ, allocator_environment(gpu=False) if as_worker else {}),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()
