"""Whole LoRA runs, whose syncs send the adapters alone."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.runs import assert_same_results
from tests.support.tiny_task import GRPO, ROLES

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_a_generator_that_names_another_source_samples_on_its_policys_frozen_weights(run, task, tmp_path):
    other = shutil.copytree(task.parent / "model", tmp_path / "other")
    file = other / "model.safetensors"
    save_file({name: tensor.flip(0) for name, tensor in load_file(file).items()}, file)
    text = f'{ROLES}{GRPO}model other {{ source = "{other}" }}'
    lines = run(task, "actor.lora.rank=2", "rollout.model=other", text=text)
    assert all(line["actor/mismatch"] < 1e-5 for line in lines)
    assert_same_results(lines, run(task, "actor.lora.rank=2"))
