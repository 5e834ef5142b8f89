from functools import cache

import pytest

from tests.runtime.engine import reference
from tests.runtime.engine.variants import VARIANTS


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """By the name of a family, or of a variant."""

    @cache
    def save(name, critic=False):
        family, config = VARIANTS.get(name, (name, {}))
        return reference.save_model(tmp_path_factory.mktemp(family), family, critic, config)

    return save
