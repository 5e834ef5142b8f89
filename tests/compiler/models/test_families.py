import json

import pytest

from distrl.compiler.families.config import BadConfig
from distrl.compiler.families.registry import all_families, config_for, read_config
from distrl.compiler.plan.architecture import Attention, Dense, Layer, Rope
from distrl.compiler.plan.model import Model
from distrl.dsl.schema.blocks import FAMILIES
from tests.support.engines import tiny_model

INT4 = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": {"weights": {}}}}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "vocab_size": 50,
}
SCALINGS = [
    {"type": "linear", "factor": 2.5},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 512,
    },
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8, "beta_slow": 2, "attention_factor": 1.5},
    {"rope_type": "yarn", "factor": 40, "mscale": 0.7, "mscale_all_dim": 1.0, "truncate": False},
]


def as_transformers_saves(config):
    from transformers import AutoConfig

    parsed = AutoConfig.for_model(**json.loads(json.dumps(config)))
    return parsed, json.loads(parsed.to_json_string())


def test_an_old_config_is_read():
    architecture = read_config(LLAMA | {"rope_theta": 500000, "rms_norm_eps": 1e-5, "rope_scaling": None})
    assert architecture.layers == (Layer(Attention(heads=4, kv_heads=4, head_size=64), Dense(width=96)),) * 2
    assert (architecture.hidden, architecture.vocab, architecture.context, architecture.tied) == (256, 50, 2048, False)
    assert (architecture.rope, architecture.norm_eps) == (Rope(channels=64, base=500000), 1e-5)


def test_a_spec_can_name_only_real_families():
    assert set(FAMILIES) - {"transformers"} <= all_families().keys()


@pytest.mark.slow
@pytest.mark.parametrize("family", all_families())
def test_what_a_config_leaves_out_is_what_transformers_assumes(family):
    shape = tiny_model(family).shape
    made_up = config_for(shape)
    sizes = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 50} if family == "gpt2" else LLAMA
    sparse = sizes | {"model_type": made_up["model_type"], "n_layer" if family == "gpt2" else "num_hidden_layers": 30}
    if shape.experts:
        sparse |= {key: 64 for key in made_up if key.endswith("_experts")} | {"moe_intermediate_size": 12}
    for config in (sparse, made_up):
        assert read_config(config) == read_config(as_transformers_saves(config)[1])
    assert read_config(made_up).shape == shape


@pytest.mark.slow
@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_scaling_matches_transformers_in_both_spellings(scaling, tmp_path):
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    from distrl.runtime.engine.rope import frequencies
    from distrl.runtime.weights.config import written_config

    old = LLAMA | {"rope_theta": 50000.0, "rope_scaling": scaling}
    architecture = read_config(old)
    parsed, new = as_transformers_saves(old)
    (tmp_path / "config.json").write_text(json.dumps(new))
    written = written_config(Model(architecture=architecture, source=str(tmp_path)))
    assert ("rope_parameters" in new, "rope_parameters" in written) == (True, False)
    assert read_config(new) == read_config(written) == architecture

    theirs = LlamaRotaryEmbedding(parsed)
    assert frequencies(architecture.rope) == pytest.approx(theirs.inv_freq.tolist(), rel=1e-5)
    assert architecture.rope.scaling.attention_factor == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, '`model_type` = "gemma" is not supported'),
        ({"hidden_act": "gelu"}, '`hidden_act` = "gelu" is not supported'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, '`rope_type` = "dynamic"'),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "`partial_rotary_factor` = 0.5"),
        ({"rope_scaling": {"type": "linear"}}, "`factor` is missing"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"]}, "`layer_types` must list 2 layers"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 2}, '`layer_types` = "chunked_attention"'),
        (config_for(tiny_model("gpt2").shape) | {"scale_attn_by_inverse_layer_idx": True}, "`scale_attn_by_inverse"),
        (config_for(tiny_model("deepseek_v3").shape) | {"n_group": 3}, "2 of 4 experts from .* `n_group` = 3"),
        ({"model_type": "qwen3_5", "linear_num_value_heads": 24}, r"`linear_num_value_heads` \(24\) must divide"),
        ({"model_type": "qwen3_5", "text_config": []}, "`text_config` must be an object"),
        ({"model_type": "qwen3_5", "attn_output_gate": False}, "`attn_output_gate` = false"),
        ({"model_type": "qwen3_5", "text_config": {"quantization_config": {}}}, "inside `text_config`"),
        ({"model_type": "glm4_moe", "scoring_func": "softmax"}, "`scoring_func`"),
        ({"model_type": "deepseek_v3", "topk_method": "greedy"}, "`topk_method`"),
        ({"model_type": "deepseek_v3"}, "leave all 2 layers dense"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": 3}, "`mlp_only_layers` must be a list"),
        ({"num_hidden_layers": 10**9}, "the most is 10,000"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "`quantization_config`"),
        ({"quantization_config": "fp8"}, "`quantization_config`"),
        ({"quantization_config": INT4}, "`quantization_config`"),
        (
            {"quantization_config": INT4 | {"format": "float-quantized", "transform_config": {"a": 1}}},
            "`quantization_c",
        ),
        ({"hidden_size": None}, "`hidden_size` is missing"),
        ({"vocab_size": "50"}, '`vocab_size` must be a positive number, but is "50"'),
        ({"num_attention_heads": 0}, "`num_attention_heads` must be a positive number"),
        ({"num_hidden_layers": 2.5}, "`num_hidden_layers` must be a whole number"),
    ],
)
def test_other_maths_is_refused_by_name(change, message):
    with pytest.raises(BadConfig, match=message):
        read_config(LLAMA | change)


def test_settings_that_change_nothing_are_accepted():
    idle = {"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False, "attention_dropout": 0.1}
    assert read_config(LLAMA | idle) == read_config(LLAMA | {"model_type": "qwen2"})
