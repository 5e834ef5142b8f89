import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from distrl.compiler.plan.roles import Lora
from distrl.runtime.errors import InputError, NonFiniteError
from distrl.runtime.weights.export import export, export_adapter
from tests.runtime.weights.support import (
    TOKENS,
    assert_close,
    assert_differ,
    fresh_scores,
    pretrained,
    reshaped,
    run,
    their_scores,
    train_and_save,
    trainer_role,
)
from tests.runtime.weights.test_checkpoint import spoil_and_save
from tests.support.engines import FAMILIES, tiny_model

pytestmark = pytest.mark.slow

LORA = Lora(rank=2, alpha=6)


def load(folder, critic=False):
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    kind = AutoModelForSequenceClassification if critic else AutoModelForCausalLM
    theirs, problems = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    assert theirs.config.architectures == [type(theirs).__name__]
    return theirs


@pytest.mark.parametrize(
    ("family", "has_source", "settings"),
    [
        ("llama", True, {"tp": 2, "lora": LORA}),
        ("qwen2", True, {"kind": "critic", "pp": 2}),
        ("qwen3", False, {"tp": 2}),
        ("qwen3_moe", False, {"dp": 2, "ep": 2, "distributed": True}),
        ("mixtral", True, {"lora": LORA}),
        ("gpt2", False, {"tp": 2, "lora": LORA}),
    ],
)
def test_transformers_loads_an_export_and_scores_alike(tmp_path, family, has_source, settings):
    model = pretrained(tmp_path / "source", family)[0] if has_source else tiny_model(family, layers=2)
    role = trainer_role(model, **settings)
    before, after = run(role, train_and_save, model, tmp_path / "saved")[0]
    export(tmp_path / "saved", role, model, tmp_path / "out", file_bytes=30_000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert_differ(before, after)
    assert_close(their_scores(load(tmp_path / "out", role.kind == "critic")), after)


def test_an_export_has_the_tokenizer_and_the_dtype_and_overwrites_nothing(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "end": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="end", chat_template="{{ messages[0].content }} b"
    )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    model = replace(tiny_model(layers=1), tokenizer=str(tmp_path / "tokenizer"))
    role = trainer_role(model, dtype="bf16")
    run(role, train_and_save, model, tmp_path / "saved")
    out = tmp_path / "new" / "out"

    with pytest.raises(InputError, match="has no tokenizer files"):
        export(tmp_path / "saved", role, replace(model, tokenizer=str(tmp_path / "saved")), out)
    assert not list(out.parent.iterdir())
    out.mkdir()
    export(tmp_path / "saved", role, model, out)
    exported = AutoTokenizer.from_pretrained(out)
    assert exported.apply_chat_template([{"role": "user", "content": "a"}])["input_ids"] == [1, 2]
    theirs = load(out)
    assert (theirs.dtype, theirs.generation_config.eos_token_id) == (torch.bfloat16, 3)
    with pytest.raises(InputError, match="is not an empty folder"):
        export(tmp_path / "saved", role, model, out)


def test_a_bf16_export_is_the_trainers_own_weights_and_fp32_gives_the_masters(tmp_path):
    model, original = pretrained(tmp_path / "source", "qwen2")
    role = trainer_role(model, dtype="bf16", lr=1e-4)
    _, after = run(role, train_and_save, model, tmp_path / "saved")[0]
    export(tmp_path / "saved", role, model, tmp_path / "own")
    assert torch.equal(run(role, fresh_scores, replace(model, source=str(tmp_path / "own")))[0], after)
    export(tmp_path / "saved", role, model, tmp_path / "masters", dtype="fp32")
    moved = load(tmp_path / "masters").lm_head.weight - original.lm_head.weight.bfloat16()
    assert moved.abs().median().item() == pytest.approx(2e-4, rel=0.3)  # two steps of Adam


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_shorter_context_does_not_shorten_the_export(tmp_path, family):
    model, original = pretrained(tmp_path / "source", family)
    model = reshaped(model, context=16)
    role = trainer_role(model)
    _, after = run(role, train_and_save, model, tmp_path / "saved")[0]
    export(tmp_path / "saved", role, model, tmp_path / "out")
    theirs = load(tmp_path / "out")
    assert theirs.config.max_position_embeddings == 64
    assert_close(their_scores(theirs), after)
    if family == "gpt2":
        assert torch.equal(theirs.transformer.wpe.weight[16:], original.transformer.wpe.weight[16:])


def save_unchecked(role, model, folder):
    """As distrl 0.1 could."""
    with mock.patch("distrl.runtime.weights.checkpoint.require_finite", return_value=None):
        spoil_and_save(role, model, folder, 0, "")


def test_nothing_non_finite_is_exported(tmp_path):
    model, _ = pretrained(tmp_path / "source", "llama")
    for lora, write in (None, export), (LORA, export), (LORA, export_adapter):
        role, saved = trainer_role(model, lora=lora), tmp_path / f"{write.__name__}{bool(lora)}"
        run(role, save_unchecked, model, saved)
        with pytest.raises(NonFiniteError, match="holds NaN or infinite values, so nothing was exported"):
            write(saved, role, model, tmp_path / "new" / "out")
        assert not list((tmp_path / "new").iterdir())


def test_a_file_that_appears_during_an_export_is_kept(tmp_path, monkeypatch):
    model, out = tiny_model(layers=1), tmp_path / "out"
    role = trainer_role(model)
    run(role, train_and_save, model, tmp_path / "saved")

    def save_and_meddle(*args, **options):
        save_file(*args, **options)
        out.mkdir()
        (out / "config.json").write_text("mine")

    monkeypatch.setattr("distrl.runtime.weights.export.save_file", save_and_meddle)
    with pytest.raises(InputError, match="is not an empty folder"):
        export(tmp_path / "saved", role, model, out)
    assert {file.name: file.read_text() for file in out.iterdir()} == {"config.json": "mine"}


CHAT = [{"role": "user", "content": "Is 1 + 1 = 2, é?"}, {"role": "assistant", "content": "Yes"}]
VERSION_4 = Path(sys.prefix, "transformers-4")
UNDER_VERSION_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57.")
chat, tokens, folders = json.load(sys.stdin)
results = []
for folder in folders:
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = model(torch.tensor(tokens)).logits.tolist()
    results.append([tokenizer.apply_chat_template(chat), model.generation_config.eos_token_id, logits])
print(json.dumps(results))
"""


def base_tokenizer(folder):
    """As Qwen's base models have, its end token is not the one that ends its template's turns."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = ["<|im_start|>", "<s>", "<|endoftext|>", "<|im_end|>"]
    letters = sorted(set("abcdefghijklmnopqrstuvwxyzIY0123456789+=,?.ĠĊÃ©"))
    inner = Tokenizer(models.BPE({shard: index for index, shard in enumerate(special + letters)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="<|endoftext|>", extra_special_tokens=special[::3]
    )
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_a_padding_token_that_has_no_embedding_stays_out_of_the_config(tmp_path):
    model, _ = pretrained(tmp_path / "source", "llama", layers=1)
    tokenizer = base_tokenizer(tmp_path / "source")
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), model.shape.vocab)])
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(tmp_path / "source")
    assert tokenizer.pad_token_id == model.shape.vocab
    role = trainer_role(model)
    run(role, train_and_save, model, tmp_path / "saved")
    export(tmp_path / "saved", role, model, tmp_path / "out")
    assert load(tmp_path / "out").config.pad_token_id is None


def test_exports_load_under_transformers_4_and_stop_where_a_turn_ends(tmp_path):
    assert VERSION_4.is_dir(), "`make install` puts tests/transformers-4.txt there"
    expected = {}
    for family in FAMILIES:
        model, _ = pretrained(tmp_path / family, family, layers=1)
        chat = base_tokenizer(tmp_path / family).apply_chat_template(CHAT)["input_ids"]
        role, out = trainer_role(model, lora=LORA, dtype="bf16"), tmp_path / family / "out"
        run(role, train_and_save, model, tmp_path / family / "saved")
        export(tmp_path / family / "saved", role, model, out)
        theirs = load(out)
        assert theirs.config.eos_token_id == theirs.generation_config.eos_token_id == [2, 3]
        expected[str(out)] = theirs(TOKENS).logits.detach()
    done = subprocess.run(
        [sys.executable, "-c", UNDER_VERSION_4],
        input=json.dumps([CHAT, TOKENS.tolist(), list(expected)]),
        env=os.environ | {"PYTHONPATH": str(VERSION_4)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for (tokens, ends, logits), ours in zip(json.loads(done.stdout), expected.values(), strict=True):
        assert (tokens, ends) == (chat, [2, 3])
        assert_close(torch.tensor(logits), ours)
