"""What the compiler makes of models whose layers are not all a Llama's."""

import json
from dataclasses import asdict

import pytest

from distrl.compiler.families.registry import catalogued, config_for
from distrl.compiler.lower.shrink import shrunk
from distrl.compiler.plan.file import plan_from_json, plan_to_json
from tests.compiler.support import RL, compiled, planned
from tests.runtime.engine.variants import VARIANTS
from tests.support.engines import tiny_model

pytestmark = pytest.mark.usefixtures("empty_hub")
MIXTURE = ("tiny.experts=4", "tiny.top_k=2")
VLLM = "rollout.engine=vllm"


@pytest.mark.parametrize(
    ("spec", "parameters"),
    [("qwen3_5.dsl", 34_660_610_688), ("glm_air.dsl", 106_852_245_504), ("deepseek_v3.dsl", 671_026_404_352)],
)
def test_published_models_compile_with_auto_and_shrink_to_the_same_kinds(spec, parameters):
    plan = planned(spec)
    assert {role.parameters for role in plan.model_roles.values()} == {parameters}
    assert all(usage.peak.total < usage.limit_bytes for usage in plan.estimate.devices)
    assert plan_from_json(plan_to_json(plan)) == plan
    real, small = (
        [
            (layer.mixer.kind, layer.feed_forward.kind)
            for model in it.models.values()
            for layer in model.architecture.kinds
        ]
        for it in (plan, shrunk(plan))
    )
    assert small == real


def test_the_fullest_stage_is_found_where_dense_layers_come_first():
    sizes = "tiny.family=glm4_moe", "tiny.experts=64", "tiny.top_k=2", "main.devices_per_node=4"
    layouts = "actor.parallel.pp=4", "rollout.parallel.tp=4"
    (usage,) = planned(RL, *sizes, *layouts).estimate.devices
    assert usage.device > 0


def test_latent_attention_caches_its_latents_alone():
    (usage,) = planned("deepseek_v3.dsl", "rollout.cache_tokens=8000", "actor.replay_routing=false").estimate.devices
    assert max(phase.held["rollout"].kv_cache for phase in usage.phases) == 8000 * 61 * (512 + 64) * 2


@pytest.mark.parametrize(
    ("code", "words", "overrides"),
    [
        ("recurrent-split", "delta nets", ("tiny.family=qwen3_5", "actor.parallel.cp=2")),
        ("megatron-setting", "sigmoid", ("tiny.family=glm4_moe", *MIXTURE, "actor.megatron.moe_aux_loss_coeff=0.1")),
        ("impossible-shape", "cannot have", ("tiny.family=deepseek_v3", *MIXTURE, "tiny.kv_heads=2")),
        ("impossible-shape", "in pairs", ("tiny.family=qwen3_5", "tiny.head_size=12")),
        ("nothing-to-replay", "no experts", ("actor.replay_routing=true",)),
        ("unsupported-by-vllm", "replays", ("tiny.family=mixtral", *MIXTURE, "actor.replay_routing=true", VLLM)),
        (
            "unsupported-by-vllm",
            "no fp32 kernels",
            ("tiny.family=qwen3_5", "main.device=h100", "tiny.dtype=fp32", VLLM),
        ),
        ("unsupported-by-vllm", "no adapters", ("tiny.family=glm4_moe", *MIXTURE, "actor.lora.rank=2", VLLM)),
    ],
)
def test_what_they_cannot_do_is_one_error(code, words, overrides):
    (found,) = (each for each in compiled(RL, *overrides).diagnostics if each.severity == "error")
    assert (found.code, words in found.message) == (code, True)


@pytest.mark.parametrize(("which", "words"), [("sliding qwen3", "only some layers"), ("moonlight", "rope_interleave")])
def test_settings_that_vllm_would_silently_ignore_are_refused(tmp_path, which, words):
    family, config = VARIANTS[which]
    (tmp_path / "config.json").write_text(json.dumps(config_for(tiny_model(family).shape) | config))
    start, end = RL.index("model tiny"), RL.index("}", RL.index("model tiny")) + 1
    (found,) = compiled(RL, (RL[start:end], f'model tiny {{ source = "{tmp_path}" }}'), VLLM).diagnostics
    assert (found.code, words in found.message) == ("unsupported-by-vllm", True)


def test_a_written_shape_stands_for_a_missing_source_only_if_it_is_a_published_one():
    published = catalogued("Qwen/Qwen3.5-9B")
    sizes = [f"tiny.{key}={str(value).lower()}" for key, value in asdict(published.shape).items() if value]
    absent = *sizes, "tiny.source=/absent/Qwen3.5-9B"
    assert planned(RL, *absent).models["tiny"].architecture == published
    (found,) = compiled(RL, *absent, "tiny.layers=8").diagnostics
    assert (found.code, "more sizes than a spec can write" in found.help) == ("incomplete-shape", True)
