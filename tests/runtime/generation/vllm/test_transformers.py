"""Whole runs, with the transformers engine training and real vLLM sampling."""

import shutil

import pytest

from tests.runtime.data.models import model_with_tokenizer
from tests.runtime.engine.transformers import models
from tests.runtime.generation.vllm.test_runs import assert_sampled_by, run, write_spec

pytestmark = pytest.mark.vllm

SIZES = {"vocab_size": 261, "hidden_size": 128, "intermediate_size": 64, "max_position_embeddings": 128}
GROUPED = SIZES | {"head_dim": 32}
SHARDED = "main.devices_per_node=2 actor.distributed_optimizer=true rollout.parallel.tp=2"


@pytest.mark.parametrize(
    ("kind", "sizes", "overrides"),
    [
        ("granite", SIZES, SHARDED),
        ("gpt_neox", SIZES, ""),
        ("mixtral", GROUPED, "small.family=transformers"),
        ("gemma3", {"text_config": models.CONFIGS["gemma3"]["text_config"] | GROUPED}, ""),
    ],
    ids=["from shards to tp", "a renamed head", "joined experts", "a vision wrapper"],
)
def test_greedy_samples_equal_transformers_before_and_after_a_sync(tmp_path, kind, sizes, overrides):
    write_spec(tmp_path, "llama")
    shutil.rmtree(tmp_path / "model")
    models.save_model(tmp_path / "model", kind, **sizes)
    model_with_tokenizer(tmp_path / "model", None)
    assert_sampled_by(tmp_path, run(tmp_path, "trial.steps=2", *overrides.split()), [0, 1])
