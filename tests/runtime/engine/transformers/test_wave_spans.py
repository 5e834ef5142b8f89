import pytest
import torch

from distrl.runtime.generation.transformers.own_cache import Caching
from distrl.runtime.workers.spans import recording
from tests.runtime.engine.transformers import jobs
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow


def span_names(role, model):
    with recording("spans", torch.device("cpu")) as recorded:
        jobs.samples(role, model, 4096, Caching.PADDED, interrupt=True)
    return [span.name for span in recorded.spans]


def test_a_model_with_its_own_cache_shows_prefill_and_decode(tiny):
    model = tiny("lfm2")
    assert run_ranks(1, span_names, jobs.trained_role(model), model) == [["prefill", "decode"] * 2]
