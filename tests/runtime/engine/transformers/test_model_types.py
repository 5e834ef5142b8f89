"""Each type of model beside plain transformers: scores, gradient norms, updates, greedy tokens and the export."""

from functools import cache

import pytest
import torch
from safetensors import safe_open

from distrl.runtime.engine.transformers.network import Tail
from distrl.runtime.weights.export import export
from tests.runtime.engine.jobs import make_rows
from tests.runtime.engine.reference import assert_same
from tests.runtime.engine.transformers import jobs, models
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow

ROWS = make_rows()
# Whether rows are packed, what follows the head's product, and how the generator caches.
WAYS = {
    "llama": (True, Tail(), "PAGED"),
    "gemma2": (False, Tail(cap=2.0), "PADDED"),
    "gemma3": (True, Tail(), "PAGED"),
    "gemma4_text": (True, Tail(cap=2.0), "PAGED"),
    "cohere": (True, Tail(scale=0.5), "PAGED"),
    "granite": (True, Tail(scale=0.5), "PAGED"),
    "phi3": (True, Tail(), "PAGED"),
    "olmo2": (True, Tail(), "PAGED"),
    "gpt_oss": (False, Tail(), "PADDED"),
    "mixtral": (True, Tail(), "PAGED"),
    "gpt_neox": (True, Tail(), "PAGED"),
    "opt": (True, Tail(), "PAGED"),
    "falcon_h1": (False, Tail(scale=0.5), "PADDED"),
    "nemotron_h": (False, Tail(), "PADDED"),
    "lfm2": (False, Tail(), "PADDED"),
    "mamba2": (False, Tail(), "PADDED"),
    "qwen3_5_text": (False, Tail(), "PADDED"),
    "gpt2": (True, Tail(), "PAGED"),
    "bloom": (False, Tail(), "PADDED"),
    "phi": (True, Tail(), "PAGED"),
    "llama4_text": (False, Tail(), "EQUAL"),
    "deepseek_v3": (True, Tail(), "PAGED"),
}
LONG = ("gpt2", "bloom", "phi", "deepseek_v3")


@cache
def expected_of(source):
    module = models.load(source)
    record = models.train(module, ROWS, entropy=True)
    return type(module), record, [models.greedy(module, it, jobs.NEW_TOKENS, jobs.ENDS) for it in jobs.PROMPTS]


def stored_names(folder):
    with safe_open(f"{folder}/model.safetensors", "pt") as file:
        return set(file.keys())


@pytest.mark.parametrize("dp", [1, 2])
@pytest.mark.parametrize("kind", [pytest.param(it, marks=[pytest.mark.long] * (it in LONG)) for it in WAYS])
def test_it_trains_samples_and_exports_as_plain_transformers_does(tiny, tmp_path, kind, dp):
    model = tiny(kind)
    sharded = {"sharded": True, "recompute": "full", "micro_tokens": 70} if dp > 1 else {"micro_batch": 3}
    role = jobs.trained_role(model, dp=dp, **sharded)
    record, completions, ways = run_ranks(dp, jobs.whole_life, role, model, ROWS, tmp_path / "saved")[-1]
    original_class, expected, greedy = expected_of(model.source)
    assert_same(record, expected, tolerance=2e-4)
    assert len(completions) == 2 * len(greedy)
    for each in completions:
        tokens, log_probs = greedy[each.request]
        assert each.tokens == tokens
        assert each.log_probs == pytest.approx(log_probs, abs=3e-4)
    export(tmp_path / "saved", role, model, tmp_path / "out")
    exported = models.load(tmp_path / "out")
    assert type(exported) is original_class
    assert stored_names(tmp_path / "out") == stored_names(model.source)
    torch.testing.assert_close(models.scores(exported, ROWS), record.after, atol=1e-4, rtol=0)
    assert ways == WAYS[kind]
