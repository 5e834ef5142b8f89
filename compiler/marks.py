"""Labels that the diagnostics of several passes share."""

from distrl.compiler.context import Context
from distrl.compiler.plan.wording import counted
from distrl.dsl.diagnostic import Label


def size_marks(context: Context, pool: str) -> list[Label]:
    """The places that decide how many devices a pool has."""
    spec, nodes = context.spec, context.pools[pool].nodes
    keys = [key for key in (f"{pool}.nodes", f"{pool}.devices_per_node") if spec.written(key)] or [pool]
    texts = [""] * (len(keys) - 1) + [f"`{pool}` has {counted(sum(nodes), 'device')}"]
    return [mark for key, text in zip(keys, texts, strict=True) for mark in spec.mark(key, text)]
