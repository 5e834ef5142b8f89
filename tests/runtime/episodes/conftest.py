from functools import cache

import pytest

from tests.runtime.episodes.support import Stage


@pytest.fixture(scope="package")
def stage_of(tmp_path_factory):
    return cache(lambda family: Stage(tmp_path_factory.mktemp("stage"), family))


@pytest.fixture
def stage(stage_of):
    return stage_of("qwen3")
