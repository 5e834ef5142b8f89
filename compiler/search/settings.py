"""A role's choices as a spec writes them."""

from distrl.compiler.plan.roles import ModelRole
from distrl.compiler.search.options import SIZES, TRAINING_KEYS

# What a key means when a spec leaves it out. dp and micro_batch have no fixed default.
DEFAULTS = dict.fromkeys(SIZES[1:], "1") | {
    "recompute": "none",
    "offload": "[]",
    "park": "[]",
    "distributed_optimizer": "false",
}


def settings_of(name: str, role: ModelRole) -> dict[str, str]:
    """By the keys that `--set` takes."""
    values = {f"parallel.{size}": getattr(role.parallel, size) for size in SIZES}
    values |= {"micro_batch": role.micro_batch, "micro_tokens": role.micro_tokens, "park": role.park}
    if role.training:
        values |= {key: getattr(role.training, key) for key in TRAINING_KEYS}
    if role.generation:
        values["cache_tokens"] = role.generation.cache_tokens or None
    return {f"{name}.{key}": _written(value) for key, value in values.items() if value is not None}


def _written(value: object) -> str:
    return f"[{', '.join(value)}]" if isinstance(value, tuple) else str(value).lower()
