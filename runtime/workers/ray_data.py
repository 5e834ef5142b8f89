"""Maps a function over tasks on all of a cluster's nodes, with Ray Data. No node but this one need see any file."""

import logging
import os
import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrl.runtime.errors import RunError
from distrl.runtime.workers import compat

_READERS = 4
_BLOCK_BYTES = 2**20  # below a task's size, so that each is a block


def spare_cores() -> int:
    """Those that no pool has reserved, where they are on more nodes than this one."""
    if not ray.is_initialized():
        return 0
    free = {node: int(it.get("CPU", 0)) for node, it in compat.free_resources().items()}
    return sum(free.values()) if any(free[it] for it in free.keys() - {_this_node()}) else 0


def on_nodes(
    environment: Mapping[str, str],
    work: Callable[[Any], Any],
    tasks: Callable[[int], Iterator[Any]],
    items: list[int],
    most: int,
) -> Iterator[Any]:
    """The results in order. `tasks` runs on this node, with these variables."""
    import ray.data
    from ray.data import DataContext, TaskPoolStrategy

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = DataContext.get_current()
    context.enable_progress_bars, context.target_max_block_size = False, _BLOCK_BYTES
    context.execution_options.preserve_order = True
    here = NodeAffinitySchedulingStrategy(_this_node(), soft=False)
    dataset: Any = ray.data.from_items(items, override_num_blocks=len(items))
    dataset = dataset.flat_map(
        _list,
        fn_args=(tasks, dict(environment)),
        num_cpus=0,
        compute=TaskPoolStrategy(size=_READERS),
        scheduling_strategy=here,
    ).map(
        _do,
        fn_args=(uuid.uuid4().hex, [ray.put(pickle.dumps(work))]),
        num_cpus=1,
        compute=TaskPoolStrategy(size=max(1, min(most, spare_cores()))),
        scheduling_strategy="SPREAD",
    )
    for row in dataset.iter_rows():
        if isinstance(result := pickle.loads(row["value"]), RunError):
            raise result
        yield result


def _this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def _list(row: dict[str, Any], tasks: Callable[[int], Iterator[Any]], environment: dict[str, str]) -> Iterator[Any]:
    """An error travels as a value, so that it keeps its words and its place in the order."""
    os.environ.update(environment)
    try:
        for task in tasks(int(row["item"])):
            yield {"value": pickle.dumps(task)}
    except RunError as error:
        yield {"value": pickle.dumps(error)}


_loaded: dict[str, Callable[[Any], Any]] = {}


def _do(row: dict[str, Any], key: str, work: list[Any]) -> dict[str, Any]:
    if key not in _loaded:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        _loaded.clear()
        _loaded[key] = pickle.loads(ray.get(work[0]))
    try:
        task = pickle.loads(row["value"])
        return {"value": pickle.dumps(task if isinstance(task, RunError) else _loaded[key](task))}
    except RunError as error:
        return {"value": pickle.dumps(error)}
