import pytest

from distrl.compiler.estimate.parameters import count_parameters
from distrl.compiler.families.registry import architecture_for
from distrl.compiler.plan.architecture import Shape
from distrl.compiler.plan.devices import GIB, match_device

# Family, layers, hidden, heads, KV heads, head size, ffn, vocabulary, tied, experts; and the published count.
MODELS = {
    "Llama-3.1-8B": ("llama", 32, 4096, 32, 8, 128, 14336, 128256, False, 0, 8_030_261_248),
    "Qwen2.5-0.5B": ("qwen2", 24, 896, 14, 2, 64, 4864, 151936, True, 0, 494_032_768),
    "Qwen3-8B": ("qwen3", 36, 4096, 32, 8, 128, 12288, 151936, False, 0, 8_190_735_360),
    "Qwen3-30B-A3B": ("qwen3_moe", 48, 2048, 32, 4, 128, 768, 151936, False, 128, 30_532_122_624),
    "Mixtral-8x7B": ("mixtral", 32, 4096, 32, 8, 128, 14336, 32000, False, 8, 46_702_792_704),
    "GPT-2": ("gpt2", 12, 768, 12, 12, 64, 3072, 50257, True, 0, 124_439_808),
}
FIELDS = ("family", "layers", "hidden", "heads", "kv_heads", "head_size", "ffn", "vocab", "tied", "experts")


def shape_of(name):
    return architecture_for(Shape(**dict(zip(FIELDS, MODELS[name], strict=False)), context=1024, top_k=2))


@pytest.mark.parametrize("name", MODELS)
def test_counts_are_the_published_ones(name):
    assert count_parameters(shape_of(name)) == MODELS[name][-1]


def test_a_critic_has_one_output_in_place_of_the_vocabulary():
    assert count_parameters(shape_of("Llama-3.1-8B"), "critic") == 8_030_261_248 - 128256 * 4096 + 4096
    assert count_parameters(shape_of("Qwen2.5-0.5B"), "critic") == 494_032_768 + 896


@pytest.mark.parametrize(
    ("reported", "gib", "name"),
    [
        ("NVIDIA H100 80GB HBM3", 79.1, "h100"),
        ("NVIDIA H100 PCIe", 79.1, "h100_pcie"),
        ("NVIDIA H200", 139.8, "h200"),
        ("NVIDIA H20", 95, "h20"),
        ("NVIDIA A100-SXM4-40GB", 39.4, "a100_40g"),
        ("NVIDIA A100-SXM4-80GB", 79.2, "a100_80g"),
        ("NVIDIA A10", 22.1, "a10"),
        ("NVIDIA L4", 22, "l4"),
        ("NVIDIA L40S", 44.4, "l40s"),
        ("Tesla V100-SXM2-16GB", 15.8, "v100_16g"),
        ("NVIDIA GeForce RTX 4090", 23.6, "rtx4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 15.6, None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9.8, None),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 39.3, None),
        ("AMD Instinct MI300X", 192, None),
    ],
)
def test_a_gpu_is_known_by_its_name_and_memory(reported, gib, name):
    device = match_device(reported, int(gib * GIB))
    assert (device and device.name) == name
