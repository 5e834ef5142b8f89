import json
from functools import cache

import pytest

from distrl.compiler.plan.experiment import Data
from distrl.runtime.data.dataset import Dataset
from tests.runtime.data.models import CHATML, model_with_tokenizer


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return model_with_tokenizer(tmp_path_factory.mktemp("model"), CHATML)


@pytest.fixture(scope="session")
def model_with(tmp_path_factory):
    """Gives the model that has a chat template."""
    return cache(lambda template: model_with_tokenizer(tmp_path_factory.mktemp("model"), template))


@pytest.fixture
def load(tmp_path, model):
    """Builds a dataset from rows, or from a file's bytes."""

    def load(rows, kind="prompts", file="rows.jsonl", model=model, seed=0, **settings):
        path = tmp_path / file
        path.write_bytes(rows if isinstance(rows, bytes) else "".join(json.dumps(row) + "\n" for row in rows).encode())
        settings = {"batch": None, "max_tokens": 500, "shuffle": False} | settings
        return Dataset("train", Data(kind=kind, model=model and "m", paths=(str(path),), **settings), model, seed)

    return load
