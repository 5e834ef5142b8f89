"""Finds the families, and reads and writes config.json through them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from distrl.compiler import families
from distrl.compiler.families.config import BadConfig, Config, UnsupportedSetting
from distrl.compiler.families.family import Family
from distrl.compiler.families.names import Names
from distrl.compiler.families.quantization import SUPPORTED, can_widen
from distrl.compiler.plan.architecture import Architecture, Shape


@cache
def all_families() -> dict[str, Family]:
    modules = (import_module(f"{families.__name__}.{each.name}") for each in iter_modules(families.__path__))
    return {module.FAMILY.name: module.FAMILY for module in modules if hasattr(module, "FAMILY")}


def read_config(config: Config) -> Architecture:
    if "model_type" not in config:
        raise BadConfig("`model_type` is missing")
    if (packing := config.get("quantization_config")) is not None and not can_widen(packing):
        raise BadConfig(f"its `quantization_config` is not supported (supported: {SUPPORTED})")
    if family := family_of(config):
        return family.read(config)
    raise UnsupportedSetting("model_type", config["model_type"], tuple(all_families()))


def family_of(config: Config) -> Family | None:
    return next((it for it in all_families().values() if config.get("model_type") in (it.name, *it.aliases)), None)


def config_for(shape: Shape) -> dict[str, Any]:
    """The config.json of a model without a source."""
    family = all_families()[shape.family]
    return {"model_type": family.name} | family.further_sizes(shape) | family.sizes(shape)


def architecture_for(shape: Shape) -> Architecture:
    return read_config(config_for(shape))


def likely_architecture(shape: Shape) -> Architecture | None:
    """Of a source whose config.json is not at hand. None where a shape says too little of the layers."""
    family = all_families()[shape.family]
    if not family.further_sizes(shape):
        return architecture_for(shape)
    known = (replace(family.read(config), context=shape.context, tied=shape.tied) for _, config in family.releases())
    return next((each for each in known if each.shape == shape), None)


def names_of(architecture: Architecture) -> Names:
    return all_families()[architecture.family].names(architecture)


def catalogue() -> Iterator[str]:
    """Widely used hub ids, whose shapes are known offline."""
    return (source for source, _ in _releases().values())


@cache
def catalogued(source: str) -> Architecture | None:
    found = _releases().get(source.lower())
    return read_config(found[1]) if found else None


@cache
def _releases() -> dict[str, tuple[str, dict[str, Any]]]:
    return {
        source.lower(): (source, {"model_type": family.name} | config)
        for family in all_families().values()
        for source, config in family.releases()
    }
