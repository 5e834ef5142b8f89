from functools import cache

import pytest

from tests.runtime.engine.transformers import models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return cache(lambda kind, scalar_head=False: models.save_model(tmp_path_factory.mktemp(kind), kind, scalar_head))
