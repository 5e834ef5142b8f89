import json

import pytest

from distrl.compiler.estimate.parameters import count_parameters
from distrl.compiler.families.registry import catalogue, catalogued
from tests.compiler.support import codes, compiled, planned

pytestmark = pytest.mark.usefixtures("empty_hub")
PUBLISHED = {
    "meta-llama/Llama-3.2-1B": 1_235_814_400,
    "meta-llama/Llama-3.2-3B": 3_212_749_824,
    "meta-llama/Llama-3.1-8B": 8_030_261_248,
    "meta-llama/Llama-3.1-70B": 70_553_706_496,
    "meta-llama/Llama-3.1-405B": 405_853_388_800,
    "Qwen/Qwen2.5-0.5B": 494_032_768,
    "Qwen/Qwen2.5-1.5B": 1_543_714_304,
    "Qwen/Qwen2.5-3B": 3_085_938_688,
    "Qwen/Qwen2.5-7B": 7_615_616_512,
    "Qwen/Qwen2.5-14B": 14_770_033_664,
    "Qwen/Qwen2.5-32B": 32_763_876_352,
    "Qwen/Qwen2.5-72B": 72_706_203_648,
    "Qwen/Qwen3-0.6B": 596_049_920,
    "Qwen/Qwen3-1.7B": 1_720_574_976,
    "Qwen/Qwen3-4B": 4_022_468_096,
    "Qwen/Qwen3-8B": 8_190_735_360,
    "Qwen/Qwen3-14B": 14_768_307_200,
    "Qwen/Qwen3-32B": 32_762_123_264,
    "Qwen/Qwen3-30B-A3B": 30_532_122_624,
    "Qwen/Qwen3-235B-A22B": 235_093_634_560,
    "mistralai/Mixtral-8x7B-v0.1": 46_702_792_704,
    "mistralai/Mixtral-8x22B-v0.1": 140_620_634_112,
    "mistralai/Mixtral-8x22B-Instruct-v0.1": 140_630_071_296,
    "HuggingFaceTB/SmolLM2-135M": 134_515_008,
    "HuggingFaceTB/SmolLM2-360M": 361_821_120,
    "HuggingFaceTB/SmolLM2-1.7B": 1_711_376_384,
    "deepseek-ai/deepseek-llm-7b-base": 6_910_365_696,
    "mistralai/Mistral-7B-v0.1": 7_241_732_096,
    "mistralai/Mistral-7B-Instruct-v0.3": 7_248_023_552,
    # The hub's totals, less the vision tower, the layers for multi-token prediction, routers' biases and FP8's scales.
    "Qwen/Qwen3-Next-80B-A3B-Instruct": 81_324_862_720 - 1_650_471_424,
    "Qwen/Qwen3.5-0.8B": 873_438_784 - 100_592_896 - 20_452_864,
    "Qwen/Qwen3.5-2B": 2_274_069_824 - 331_416_576 - 60_828_160,
    "Qwen/Qwen3.5-4B": 4_659_865_088 - 333_514_240 - 120_599_552,
    "Qwen/Qwen3.5-9B": 9_653_104_368 - 456_010_480 - 243_290_624,
    "Qwen/Qwen3.5-27B": 27_781_427_952 - 460_730_096 - 424_699_392,
    "Qwen/Qwen3.5-35B-A3B": 35_951_822_704 - 446_571_248 - 844_640_768,
    "Qwen/Qwen3.5-122B-A10B": 125_086_497_008 - 451_290_864 - 2_523_679_232,
    "Qwen/Qwen3.5-397B-A17B": 403_397_928_944 - 456_010_480 - 6_595_568_128,
    "zai-org/GLM-4.5-Air": 110_468_824_832 - 3_616_573_568 - 5760,
    "zai-org/GLM-4.5": 358_337_791_296 - 5_539_962_272 - 14_240,
    "zai-org/GLM-4.7-Flash": 31_221_488_576 - 1_278_094_656 - 2944,
    "deepseek-ai/DeepSeek-V3": 684_531_386_000 - 13_463_426_304 - 14_848 - 41_540_496,
    # These two also hold 64 or 56 values for each layer, as many as a table of RoPE's frequencies would have.
    "moonshotai/Moonlight-16B-A3B": 15_960_111_936 - 1664 - 27 * 64,
    "moonshotai/Kimi-K2-Instruct": 1_026_408_235_864 - 23_040 - 61 * 56,
}
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 6,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "vocab_size": 8,
}
DISTIL = """
experiment distil { steps = 1 }
model small { source = "small" }
model large { source = "large" }
pool main { device = cpu }
data chats: examples { path = "chats.jsonl", batch = 2, max_tokens = 16 }
role student: policy { model = small, pool = main, optimizer { lr = 1e-5 } }
role teacher: reference { model = large, pool = main }
pipeline { student.train(chats, loss = kl(teacher.log_probs(chats))) }
"""


def save(folder, tokens=None, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    if tokens:
        vocab = {token: id for id, token in enumerate(tokens)}
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocab}}))


def test_every_catalogued_shape_has_its_published_parameter_count():
    assert {source: count_parameters(catalogued(source)) for source in PUBLISHED} == PUBLISHED
    assert {count_parameters(catalogued(source)) for source in catalogue()} == set(PUBLISHED.values())


def test_a_cached_config_wins_over_the_catalogue(empty_hub):
    assert planned("sums.dsl").models["smol"].shape.layers == 30
    repository = empty_hub / "models--HuggingFaceTB--SmolLM2-135M-Instruct"
    save(repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    assert planned("sums.dsl").models["smol"].shape.layers == 6
    assert codes("sums.dsl", "smol.layers=30") == ["shape-conflict"]
    assert planned("sums.dsl", "smol.context=99").models["smol"].shape.context == 99


def test_an_unknown_shape_skips_only_the_checks_that_need_it():
    unknown = ("sums.dsl", "smol.source=someone/else")
    (warning,) = compiled(*unknown, goal="lint").diagnostics
    assert (warning.code, "memory" in warning.notes[0]) == ("unknown-shape", True)
    assert codes(*unknown, "actor.parallel.tp=2", "smol.context=16") == [
        "past-context",
        "unfilled-pool",
        "unknown-shape",
    ]
    assert codes(*unknown, goal="plan") == ["incomplete-shape"]


@pytest.mark.parametrize("text", ["", "[]", "{", '{"model_type": []}', json.dumps(CONFIG | {"hidden_act": "relu"})])
def test_a_damaged_config_is_an_error(tmp_path, text):
    save(tmp_path / "small")
    save(tmp_path / "large")
    (tmp_path / "large" / "config.json").write_text(text)
    assert codes(DISTIL, folder=tmp_path) == ["unusable-config"]


@pytest.mark.parametrize(
    ("tokens", "size", "expected"),
    [
        ("abcdef", 16, []),
        ("abcdefg", 8, []),
        ("abcdfe", 8, ["other-vocabulary"]),
        ("abcd", 4, ["other-vocabulary"]),
        (None, 16, ["other-vocabulary"]),
        (None, 8, []),
    ],
)
def test_tokenizers_decide_where_they_are_at_hand(tmp_path, tokens, size, expected):
    save(tmp_path / "small", "abcdef")
    save(tmp_path / "large", tokens, vocab_size=size)
    changes = [("student.train(chats, loss = kl(", "student.log_probs(chats)\nstudent.train(chats, loss = kl(")]
    assert [code for code in codes(DISTIL, *changes, folder=tmp_path) if code != "unused-value"] == expected
