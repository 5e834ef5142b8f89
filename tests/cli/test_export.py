"""The options of `distrl export`, on a stored LoRA run."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from distrl.cli.app import build_app
from tests.stored import unpack

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(tmp_path):
    return unpack(tmp_path)


def export(run, out, *options):
    return CliRunner().invoke(build_app(("export",)), ["export", str(run), "--out", str(out), *options])


@torch.no_grad()
def test_the_adapter_and_the_merged_model_are_the_same_model(stored):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    for done in export(stored / "lora", stored / "merged"), export(stored / "lora", stored / "adapter", "--adapter"):
        assert done.exit_code == 0, done.output
    tokens = torch.arange(8)[None]
    base, merged = (AutoModelForCausalLM.from_pretrained(stored / name)(tokens).logits for name in ("model", "merged"))
    adapted = AutoPeftModelForCausalLM.from_pretrained(stored / "adapter")(tokens).logits
    assert (adapted - merged).norm() < 0.01 * (merged - base).norm()


def test_the_dtype_is_for_a_whole_model(stored):
    assert export(stored / "lora", stored / "out", "--adapter", "--dtype", "bf16").exit_code == 2
    assert export(stored / "full", stored / "out", "--dtype", "bf16").exit_code == 0
    assert {tensor.dtype for tensor in load_file(stored / "out/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("options", [[], ["--adapter"]])
def test_adapters_are_not_exported_onto_other_weights(stored, options):
    file = stored / "model/model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file)
    done = export(stored / "lora", stored / "out", *options)
    assert done.exit_code == 1
    assert "trained on other weights" in done.output
    assert not (stored / "out").exists()


@pytest.mark.parametrize("out", ["model", "model/config.json", "model/config.json/inside"])
def test_the_users_files_are_kept(stored, out):
    before = {file: file.read_bytes() for file in (stored / "model").iterdir()}
    done = export(stored / "lora", stored / out)
    assert done.exit_code == 1
    assert str(stored / out) in done.output
    assert {file: file.read_bytes() for file in (stored / "model").iterdir()} == before
