"""Which models go to the transformers engine, and what the compiler refuses there."""

import json

import pytest

from distrl.compiler.emit.launches import launch_files
from distrl.compiler.estimate.footprint import state_of
from distrl.compiler.estimate.stages import leading_stages
from distrl.compiler.families import installed
from distrl.compiler.lower.shrink import shrunk
from distrl.compiler.plan.file import plan_from_json, plan_to_json
from tests.compiler.support import RL, compiled, planned

SPEC = RL[: RL.index("model tiny")] + 'model tiny { source = "./model" }\n' + RL[RL.index("pool main") :]
SPEC = SPEC.replace('function = "rewards.py:first_number_matches"', "rule = exact_match")
SIZES = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}
OLMO = {"model_type": "olmo2", "vocab_size": 256, "max_position_embeddings": 512, "rope_theta": 1e4} | SIZES
LARGE = OLMO | {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 11_008}
GPUS = ("main.device=h100", "main.devices_per_node=8")


@pytest.fixture
def source(tmp_path):
    def write(config):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(config))
        return {"folder": tmp_path}

    return write


def only(result):
    (diagnostic,) = result.diagnostics
    return diagnostic


def test_another_model_type_selects_it_and_the_family_forces_it(source):
    llama = OLMO | {"model_type": "llama"}
    assert not planned(SPEC, **source(llama)).models["tiny"].architecture.on_transformers
    for config, changes in ((OLMO, ()), (llama, ["tiny.family=transformers"])):
        plan = planned(SPEC, *changes, **source(config))
        architecture = plan.models["tiny"].architecture
        assert (architecture.family, architecture.model_type) == ("transformers", config["model_type"])
        assert plan_from_json(plan_to_json(plan)) == plan
        assert [path for path in launch_files(plan) if "megatron" in path] == []
        assert shrunk(plan).models["tiny"].architecture.family == "llama"


def test_a_setting_that_a_family_refuses_has_a_way_out(source):
    where = source(OLMO | {"model_type": "llama", "hidden_act": "gelu"})
    assert "family = transformers" in only(compiled(SPEC, **where)).help
    assert planned(SPEC, "tiny.family=transformers", **where).models["tiny"].architecture.on_transformers


def test_silent_keys_take_the_defaults_of_the_installed_transformers(source):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    shape = planned(SPEC, **source({"model_type": "gemma3", "text_config": text})).models["tiny"].shape
    assert (shape.vocab, shape.heads, shape.head_size, shape.context) == (262_208, 8, 256, 131_072)


def test_without_transformers_the_usual_keys_suffice(source, monkeypatch):
    monkeypatch.setattr(installed, "_table", lambda name: {})
    assert planned(SPEC, **source(OLMO | {"model_type": "later"})).models["tiny"].shape.layers == 4
    silent = only(compiled(SPEC, **source({"model_type": "later", "hidden_size": 64})))
    assert "leaves `vocab_size` to the defaults of transformers, which is not installed" in silent.message


def test_a_wrapper_may_have_its_text_settings_at_the_top(source):
    plan = planned(SPEC, **source(OLMO | {"model_type": "qwen2_5_vl", "vision_config": {"depth": 2}}))
    assert plan.models["tiny"].architecture.wrapped


def test_fsdp_holds_a_share_of_everything(source):
    plan = planned(SPEC, *GPUS, "actor.distributed_optimizer=true", **source(LARGE))
    architecture, actor = plan.models["tiny"].architecture, plan.model_roles["actor"]
    (stage,) = leading_stages(architecture, actor)
    assert sum(state_of(architecture, actor, stage)) == pytest.approx(16 * actor.parameters / 8, rel=0.01)
    # Whole weights and gradients alone would take 36 GiB, and the generator's copy 12 more.
    assert not compiled(
        SPEC, *GPUS, "main.memory=48GiB", "actor.distributed_optimizer=true", **source(LARGE)
    ).diagnostics


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}, "never runs the code"),
        ({"model_type": "t5"}, "is no causal language model of the installed"),
        ({"model_type": "bart"}, "has an encoder"),
        ({"model_type": "roberta"}, "see later ones"),
        ({"quantization_config": {"quant_method": "awq"}}, "`quantization_config` is not supported"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "`quantization_config` is not supported"),
        ({"hidden_size": "wide"}, "`hidden_size` is missing, or"),
    ],
)
def test_a_source_that_it_cannot_run(source, config, expected):
    diagnostic = only(compiled(SPEC, **source(OLMO | config)))
    assert diagnostic.code == "unusable-config"
    assert expected in diagnostic.message


@pytest.mark.parametrize(
    "setting",
    [
        "actor.parallel.tp=2",
        "actor.parallel.pp=2",
        "actor.parallel.vpp=2",
        "actor.parallel.cp=2",
        "actor.parallel.ep=2",
        "actor.parallel.expert_tp=2",
        "actor.parallel.layers=[4]",
        "rollout.parallel.tp=2",
        "actor.edge.pool=site",
        "actor.megatron.deterministic_mode=true",
        "actor.replay_routing=true",
        "actor.offload=[optimizer]",
        "actor.recompute=selective",
        "actor.overlap_grad_reduce=false",
        "actor.optimizer.kind=muon",
        "tiny.dtype=fp16",
    ],
)
def test_what_only_megatron_does_is_an_error_that_says_why(source, setting):
    site = ["+pool site { device = cpu }"] * ("edge" in setting)
    diagnostic = only(compiled(SPEC, *site, setting, **source(OLMO)))
    assert (diagnostic.code, diagnostic.severity) == ("unsupported-by-transformers", "error")
    assert "on the transformers engine: " in diagnostic.message


def test_auto_stays_within_the_engine(source):
    keys = [f"parallel.{size}" for size in ("tp", "pp", "cp")] + ["offload", "recompute", "distributed_optimizer"]
    changes = [f"actor.{key}=auto" for key in keys] + ["rollout.parallel.tp=auto", "main.memory=60GiB"]
    plan = planned(SPEC, *GPUS, *changes, **source(LARGE))
    actor, rollout = plan.model_roles["actor"], plan.model_roles["rollout"]
    assert actor.parallel.dp == rollout.parallel.dp == 8
    assert actor.training.distributed_optimizer
    assert not actor.training.offload
    assert actor.training.recompute != "selective"
    assert rollout.generation.shares_weights_with is None


def test_memory_is_a_warning_with_remedies_that_compile(source):
    result = compiled(SPEC, *GPUS, **source(LARGE))
    assert result.plan
    assert (only(result).code, only(result).severity) == ("guessed-memory", "warning")
    assert "distributed_optimizer" in only(result).help
    assert not any(word in only(result).help for word in ("parallel.", "offload"))


def test_a_rope_that_follows_the_batch_limits_the_context(source):
    rope = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 128}
    where = source(OLMO | {"model_type": "phi3"} | rope)
    assert planned(SPEC, **where).models["tiny"].shape.context == 128
    assert "would depend on the batching" in only(compiled(SPEC, "tiny.context=256", **where)).message


def test_attention_that_drops_keys_limits_the_context(source):
    where = source(OLMO | {"model_type": "doge", "keep_window_size": 128})
    assert planned(SPEC, **where).models["tiny"].shape.context == 128
    assert "would depend on the batching" in only(compiled(SPEC, "tiny.context=256", **where)).message


def test_it_needs_a_source_and_the_same_type_on_both_sides_of_a_sync(source, tmp_path):
    assert only(compiled(RL, "tiny.family=transformers")).code == "incomplete-shape"
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.json").write_text(json.dumps(OLMO | {"model_type": "olmo"}))
    result = compiled(SPEC, '+model other { source = "./other" }', "rollout.model=other", **source(OLMO))
    assert "model_type" in only(result).notes[0]


def test_vllm_may_split_it_but_takes_no_adapters(source):
    changes = ("rollout.engine=vllm", "rollout.parallel.tp=2")
    assert planned(SPEC, *changes, **source(OLMO)).model_roles["rollout"].parallel.tp == 2
    assert only(compiled(SPEC, *changes, "actor.lora.rank=4", **source(OLMO))).code == "unsupported-by-vllm"
