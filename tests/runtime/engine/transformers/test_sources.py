"""Sources that are quantized, are damaged, or name code of their own."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from distrl.runtime.weights.export import export
from tests.runtime.engine.jobs import make_rows
from tests.runtime.engine.transformers import jobs, models
from tests.support.engines import make_role
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow

ROWS = make_rows()
EXTRA = "model.layers.1.self_attn.q_proj.bias"


def changed_copy(source, folder, change=None, **settings):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    if change:
        change(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def assert_trains_as(quantized, widened, tmp_path):
    model = models.model_at(quantized)
    role = jobs.trained_role(model, dp=2, sharded=True)
    record, *_ = run_ranks(2, jobs.whole_life, role, model, ROWS, tmp_path / "saved")[0]
    torch.testing.assert_close(record.before, models.scores(models.load(widened), ROWS), atol=1e-4, rtol=0)
    export(tmp_path / "saved", role, model, tmp_path / "out")
    torch.testing.assert_close(models.scores(models.load(tmp_path / "out"), ROWS), record.after, atol=1e-4, rtol=0)


def test_the_mxfp4_experts_of_gpt_oss_are_widened(tmp_path):
    source, wide = models.save_model(tmp_path / "source", "gpt_oss", intermediate_size=64).source, {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    quantized = changed_copy(source, tmp_path / "narrow", quantize, quantization_config={"quant_method": "mxfp4"})
    assert len(wide) == 4
    assert_trains_as(quantized, changed_copy(source, tmp_path / "wide", lambda it: it.update(wide)), tmp_path)


def test_fp8_blocks_are_widened_in_experts_too(tiny, tmp_path):
    source, wide = tiny("mixtral").source, {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("_proj.weight", "w1.weight", "w2.weight"))]:
            scales = 0.01 + torch.rand([size // 16 for size in tensors[name].shape]) / 100
            factors = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
            tensors |= {name: (tensors[name] / factors).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            wide[name] = tensors[name].float() * factors

    packing = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    quantized = changed_copy(source, tmp_path / "narrow", quantize, quantization_config=packing)
    assert any("experts" in name for name in wide)
    assert_trains_as(quantized, changed_copy(source, tmp_path / "wide", lambda it: it.update(wide)), tmp_path)


def test_code_that_a_source_names_never_runs(tiny, tmp_path):
    code = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}
    folder = changed_copy(tiny("olmo2").source, tmp_path / "model", auto_map=code, _attn_implementation="no/kernel")
    (folder / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    model = models.model_at(folder)
    (found,) = run_ranks(1, jobs.infer, make_role(model, "reference"), model, ROWS)
    torch.testing.assert_close(found, models.scores(models.load(tiny("olmo2").source), ROWS), atol=1e-4, rtol=0)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "role", "change", "expected"),
    [
        ("olmo2", "reference", lambda it: it.pop("model.norm.weight"), "have no tensor for `model.norm.weight`"),
        ("olmo2", "reference", lambda it: it.update({"model.norm.weight": torch.ones(3)}), "has shape [3]"),
        ("granite", "reference", lambda it: it.update({EXTRA: torch.ones(32)}), f"hold `{EXTRA}`, for which"),
        ("olmo2", "reward_model", None, "is not a reward model"),
        ("llama", "reference", lambda it: it.update({"lm_head.weight": torch.ones(101, 32)}), "their values differ"),
        ("mixtral", "reference", lambda it: it.pop(next(name for name in it if "experts.3.w2" in name)), "down_proj"),
    ],
)
def test_a_damaged_source_is_named_on_every_rank(tiny, tmp_path, kind, role, change, expected):
    model = models.model_at(changed_copy(tiny(kind).source, tmp_path / "model", change))
    for message in run_ranks(2, jobs.failure, make_role(model, role, dp=2), model):
        assert expected in message
        assert model.source in message


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    config = transformers.AutoConfig.for_model("xlm", vocab_size=101, emb_dim=32, n_layers=2, n_heads=4, init_std=0.3)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = models.model_at(tmp_path)
    (message,) = run_ranks(1, jobs.failure, make_role(model, "reference"), model)
    assert "is no causal language model" in message


def test_masks_that_older_files_hold_are_no_fault(tiny, tmp_path):
    old = {
        f"gpt_neox.layers.0.attention.{name}": torch.ones(4) for name in ("bias", "masked_bias", "rotary_emb.inv_freq")
    }
    model = models.model_at(changed_copy(tiny("gpt_neox").source, tmp_path / "model", lambda it: it.update(old)))
    assert run_ranks(1, jobs.failure, make_role(model, "reference"), model) == [None]


@pytest.mark.long
def test_importing_a_model_fetches_no_kernel():
    script = (
        "import kernels; kernels.get_kernel = lambda name, **_: print('fetched', name)\n"
        "{}import transformers.models.gpt_neo.modeling_gpt_neo"
    )
    plain, guarded = (
        subprocess.check_output([sys.executable, "-c", script.format(first)], text=True)
        for first in ("", "import distrl.runtime.weights.transformers\n")
    )
    assert "fetched" in plain
    assert "fetched" not in guarded
