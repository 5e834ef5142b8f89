"""The `quantization_config`s whose weights distrl can widen."""

from collections.abc import Mapping
from typing import Any

_FORMATS = ("float-quantized", "mxfp4-pack-quantized")  # of compressed-tensors
SUPPORTED = "FP8 (`fp8`, `fbgemm_fp8` or `compressed-tensors`) and `compressed-tensors`' MXFP4"


def can_widen(settings: Any) -> bool:
    if not isinstance(settings, dict):
        return False
    if settings.get("quant_method") != "compressed-tensors":
        return settings.get("quant_method") in ("fp8", "fbgemm_fp8")
    # Rotations and sparsity change what the stored weights mean.
    if settings.get("transform_config") or settings.get("sparsity_config"):
        return False
    groups = _groups(settings)
    return bool(groups) and all(
        (group.get("format") or settings.get("format")) in _FORMATS and _weights(group).get("symmetric", True)
        for group in groups
    )


def block_of(config: Mapping[str, Any]) -> tuple[int, ...]:
    """The rows and columns that share a scale, where the file has such blocks."""
    settings = config.get("quantization_config") or {}
    named = [settings.get("weight_block_size"), *(_weights(it).get("block_structure") for it in _groups(settings))]
    return tuple(next((each for each in named if isinstance(each, list)), ()))


def _groups(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    return [each for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []


def _weights(group: Mapping[str, Any]) -> dict[str, Any]:
    return group["weights"] if isinstance(group.get("weights"), dict) else {}
