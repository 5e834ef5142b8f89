"""The compiler's lists of Megatron's settings, against the real dataclass."""

from dataclasses import fields
from typing import Literal, get_args, get_origin

import pytest
from megatron.core.transformer import TransformerConfig

from distrl.compiler.plan.megatron_config import LAYOUT_DEPENDENT, RESERVED, SETTABLE, transformer_settings
from tests.support.engines import FAMILIES, make_role, tiny_model

REAL = {field.name: field.type for field in fields(TransformerConfig)}


def test_every_listed_name_is_real():
    assert RESERVED.keys() | SETTABLE.keys() <= REAL.keys()
    assert not RESERVED.keys() & SETTABLE.keys()
    assert LAYOUT_DEPENDENT.issubset(SETTABLE)


@pytest.mark.parametrize(("name", "kind"), SETTABLE.items())
def test_types_are_megatrons(name, kind):
    options = (REAL[name], *get_args(REAL[name]))
    assert kind in [get_args(option) if get_origin(option) is Literal else option for option in options]


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_distrl_sets_is_settable_or_refused_with_a_reason(family):
    model = tiny_model(family)
    settings = transformer_settings(make_role(model, pp=2, layers=(1, 3)), model.architecture)
    assert settings.keys() <= RESERVED.keys() | SETTABLE.keys()
