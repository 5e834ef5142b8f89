import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from distrl.compiler.plan.roles import Lora
from distrl.runtime.errors import InputError
from distrl.runtime.hub import Repository
from distrl.runtime.weights.config import settled
from distrl.runtime.weights.initial import InitialWeights
from distrl.runtime.weights.pretrained import Pretrained
from distrl.runtime.weights.table import coordinate_of, shards_of, whole_shards
from tests.runtime.engine import reference
from tests.runtime.engine.variants import VARIANTS
from tests.runtime.weights.support import (
    assert_close,
    assert_differ,
    fresh_scores,
    pretrained,
    reshaped,
    run,
    their_scores,
    trainer_role,
)
from tests.support.engines import make_role, tiny_model

pytestmark = pytest.mark.slow

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


# With tp = 2, a wrong interleaving of QKV or a naive cut of gate and up shows. With tp = 4 a cut runs through a group.
@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("llama", {"rope_parameters": LLAMA3}, {"tp": 2, "pp": 2}),
        ("llama", {"layers": 4, "max_shard_size": "20KB"}, {"pp": 2, "vpp": 2}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, {"tp": 4}),
        ("qwen3", {"layers": 3, "rms_norm_eps": 0.01}, {"tp": 2, "pp": 2, "layers": (1, 2)}),
        ("qwen3_moe", {}, {"tp": 2, "dp": 2, "ep": 2, "expert_tp": 2}),
        ("qwen3_moe", {"norm_topk_prob": True}, {"cp": 2, "ep": 2}),
        ("mixtral", {}, {"tp": 2, "pp": 2, "ep": 2}),
        ("gpt2", {}, {"tp": 2, "pp": 2}),
    ],
)
def test_a_loaded_model_scores_as_transformers_does(tmp_path, family, settings, layout):
    model, theirs = pretrained(tmp_path, family, **settings)
    assert_close(run(make_role(model, "reference", **layout), fresh_scores, model)[0], their_scores(theirs))


@pytest.mark.parametrize(
    ("kind", "family", "layout"), [("reward_model", "llama", {"tp": 2, "pp": 2}), ("critic", "gpt2", {"tp": 2})]
)
def test_a_scalar_head_comes_from_a_sequence_classifier(tmp_path, kind, family, layout):
    model, theirs = pretrained(tmp_path, family, labels=1)
    assert_close(run(make_role(model, kind, **layout), fresh_scores, model)[0], their_scores(theirs))


def test_a_critic_on_a_language_model_has_a_seeded_head(tmp_path):
    model, _ = pretrained(tmp_path, "qwen2")
    alone = run(make_role(model, "critic"), fresh_scores, model)[0]
    assert_close(run(make_role(model, "critic", tp=2), fresh_scores, model)[0], alone)
    assert_differ(run(make_role(model, "critic"), fresh_scores, model, 1)[0], alone)


def test_random_weights_depend_on_the_seed_and_not_on_the_layout():
    model = tiny_model("gpt2", layers=2, vocab=301, ffn=200)
    alone = run(make_role(model, "reference"), fresh_scores, model)[0]
    assert_close(run(trainer_role(model, lora=Lora(rank=2, alpha=4), tp=2, pp=2), fresh_scores, model)[0], alone)
    assert_differ(run(make_role(model, "reference"), fresh_scores, model, 1)[0], alone)


def read_all(model, kind="reference"):
    role = make_role(model, kind)
    initial = InitialWeights(settled(model), role, seed=0)
    return [initial.read(shard) for shard in whole_shards(model.architecture, role)]


def test_a_rank_needs_only_the_files_that_hold_its_shards(tmp_path):
    model, _ = pretrained(tmp_path, "qwen2", max_shard_size="4KB")
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    (tmp_path / files["lm_head.weight"]).unlink()
    role = make_role(model, tp=2, pp=2)
    source = Pretrained(Repository(str(tmp_path)))
    read = sum(
        source.read(shard.slice).numel()
        for shard in shards_of(model.architecture, role, role.parts[0], coordinate_of(role.parallel, 0))
    )
    assert read < 0.26 * sum(shard.slice.count for shard in whole_shards(model.architecture, role))
    with pytest.raises(InputError, match=f"cannot find {files['lm_head.weight']} of"):
        read_all(model)


def test_names_without_their_prefix_and_a_shorter_context_load(tmp_path):
    model, _ = pretrained(tmp_path, "gpt2")
    expected = read_all(model)
    path = tmp_path / "model.safetensors"
    save_file({name.removeprefix("transformer."): each.clone() for name, each in load_file(path).items()}, path)
    for ours, theirs in zip(read_all(reshaped(model, context=16)), expected, strict=True):
        assert torch.equal(ours, theirs[: len(ours)])
    with pytest.raises(InputError, match="has learned only 64 positions"):
        settled(reshaped(model, context=65))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stacked_experts_load_as_single_ones_do(tmp_path, family):
    model, theirs = pretrained(tmp_path / "single", family)
    theirs.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "stacked" / "model.safetensors")
    single, stacked = (Pretrained(Repository(str(tmp_path / name))) for name in ("single", "stacked"))
    role = make_role(model, dp=4, ep=2, expert_tp=2)
    for rank in range(4):
        for shard in shards_of(model.architecture, role, role.parts[0], coordinate_of(role.parallel, rank)):
            assert torch.equal(stacked.read(shard.slice), single.read(shard.slice))


def test_a_wrappers_stacked_experts_load_as_qwen_publishes_them(tmp_path):
    family, config = VARIANTS["qwen3_5_moe"]
    model = reference.save_model(tmp_path / "first", family, config=config)
    theirs = reference.load(model)
    theirs.save_pretrained(tmp_path / "stacked", save_original_format=False)
    stacked = load_file(tmp_path / "stacked/model.safetensors")[
        "model.language_model.layers.0.mlp.experts.gate_up_proj"
    ]
    assert stacked.shape == (4, 96, 32)
    model = replace(model, source=str(tmp_path / "stacked"))
    assert_close(run(make_role(model, "reference", dp=2, ep=2), fresh_scores, model)[0], their_scores(theirs))


def test_a_plan_that_guessed_other_tensors_than_the_sources_is_refused(tmp_path):
    model, _ = pretrained(tmp_path, "llama", attention_bias=True)
    with pytest.raises(InputError, match=r"disagree about `model.layers.0.self_attn.k_proj.bias`. Compile"):
        settled(model)


def test_a_tied_model_is_read_as_transformers_reads_it(tmp_path):
    model, theirs = pretrained(tmp_path, "llama")
    path, untied, expected = tmp_path / "model.safetensors", reshaped(model, tied=False), read_all(model)
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    embedding = tensors.pop("model.embed_tokens.weight")
    for names in ["model.embed_tokens.weight"], ["lm_head.weight"], ["model.embed_tokens.weight", "lm_head.weight"]:
        save_file(tensors | {name: embedding.clone() for name in names}, path)
        assert_close(read_all(model), expected, 0)
        assert_close(read_all(untied), [*expected, embedding], 0)

    save_file(tensors | {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding.flip(0)}, path)
    with pytest.raises(InputError, match=r"`lm_head\.weight` differs .* Set `tied = false`"):
        read_all(model)
    read_all(model, "critic")  # which has no use for the head
    ours = run(make_role(untied, "reference"), fresh_scores, untied)[0]
    assert_close(ours, their_scores(type(theirs).from_pretrained(tmp_path)))


def test_a_source_that_does_not_fit_is_refused_by_name(tmp_path):
    model, _ = pretrained(tmp_path, "llama")
    assert settled(reshaped(model, context=9999)) == reshaped(settled(model), context=9999)
    with pytest.raises(InputError, match=r"`layers` is 3 in the spec and 2 there; `ffn` is 8 in the spec"):
        settled(reshaped(model, layers=3, ffn=8))
    with pytest.raises(InputError, match="is not a reward model"):
        read_all(model, "reward_model")
    with pytest.raises(InputError, match=r"cannot find config\.json"):
        settled(replace(model, source=str(tmp_path / "absent")))

    path = tmp_path / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    save_file(tensors | {"score.weight": torch.zeros(2, 32)}, path)
    with pytest.raises(InputError, match=r"`score.weight` .* has shape \[2, 32\], but must have \[1, 32\]"):
        read_all(model, "reward_model")
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    with pytest.raises(InputError, match=r"no tensor `model\.norm\.weight`"):
        read_all(model)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="is damaged"):
        read_all(model)
    path.unlink()
    with pytest.raises(InputError, match=r"cannot find model\.safetensors"):
        read_all(model)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "relu"}), encoding="utf-8-sig")
    with pytest.raises(InputError, match='`hidden_act` = "relu" is not supported'):
        settled(model)
