"""One rank of real vLLM behind the protocol, against transformers. vLLM changes torch, so it gets a process."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import fields, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from distrl.compiler.plan.roles import Generation, Lora, VllmLimits
from distrl.compiler.plan.vllm_config import RESERVED, SETTABLE
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.generation.protocol import Request, Sampling, generate
from distrl.runtime.generation.vllm.installed import choose_platform
from distrl.runtime.hub import source_of
from distrl.runtime.weights.pretrained import Pretrained
from distrl.runtime.weights.slices import DTYPES
from distrl.runtime.weights.table import lora_pairs
from tests.runtime.engine.reference import load, save_model
from tests.runtime.engine.variants import VARIANTS
from tests.runtime.generation.vllm.support import SIZES, assert_greedy, chosen, gap, small_model, their_logits
from tests.support.engines import FAMILIES, make_role

pytestmark = pytest.mark.vllm

PROMPTS = [list(range(10 + 7 * row, 15 + 26 * row)) for row in range(5)]  # the longest fills two of vLLM's blocks
KERNEL_SIZES = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
KERNEL_SIZES |= {"v_head_dim": 64, "intermediate_size": 64, "shared_expert_intermediate_size": 64}
LIMITS = VllmLimits(
    max_model_len=128,
    max_num_seqs=32,
    max_num_batched_tokens=512,
    block_size=32,
    kv_cache_memory_bytes=2**23,
    gpu_memory_utilization=0.1,
)


def _in_a_world(function, *args):
    """Closing an engine ends torch's world."""
    os.environ.update(RANK="0", LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    choose_platform("cuda" if torch.cuda.is_available() else "cpu")
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return function(*args)


@pytest.fixture(scope="module")
def apart():
    """Calls a function in vLLM's process. A GPU's is new each time, since vLLM keeps pools of memory in it."""
    tasks = 1 if torch.cuda.is_available() else None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=tasks) as pool:
        yield lambda *call: pool.submit(_in_a_world, *call).result(900)


def started(model, sampling=None, lora=None, **role):
    from distrl.runtime.generation.vllm.generator import VllmGenerator

    generation = Generation(max_new_tokens=8, cache_tokens=4096, engine="vllm", vllm_limits=LIMITS, lora=lora)
    role = make_role(model, "generator", generation=generation, **role)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

    def detokenize(tokens):
        return "".join(f"<{token}>" for token in tokens)

    return closing(VllmGenerator(role, model, sampling or Sampling(), detokenize, device, "127.0.0.1"))


def fill(sink, model):
    source = Pretrained(source_of(model))
    for slice_, tensor in sink:
        tensor.copy_(source.read(slice_))


def push(generator, model, version=0):
    fill(generator.weights(), model)
    generator.weights_changed(version)


def requests(seeds=(0,), **settings):
    settings = {"max_new_tokens": 8, "temperature": 0} | settings
    return [Request(id=row, prompt=prompt, seeds=seeds, **settings) for row, prompt in enumerate(PROMPTS)]


def assert_all_greedy(generator, theirs):
    completions = generate(generator, requests())
    assert [len(each.tokens) for each in completions] == [8] * len(PROMPTS)
    return max(assert_greedy(theirs, PROMPTS[it.request], it.tokens, it.log_probs) for it in completions)


def perturbed(model, folder):
    theirs = load(model)
    for parameter in theirs.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    theirs.save_pretrained(folder)
    return replace(model, source=str(folder))


def before_and_after(folder, family):
    old = small_model(folder / "old", family)
    new, gaps = perturbed(old, folder / "new"), []
    with started(replace(old, source=None), park=("weights",)) as generator:
        generator.sleep()
        for model in (old, new):
            push(generator, model)
            gaps.append(assert_all_greedy(generator, load(model)))
            generator.sleep()
            assert generator.engine.is_sleeping()
        gaps.append(assert_all_greedy(generator, load(new)))  # after a sleep without a push
    return max(gaps)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_and_log_probs_equal_transformers_across_pushes_and_sleeps(apart, tmp_path, family):
    print(f"{family}: gap {apart(before_and_after, tmp_path, family):.1e}")


def other_layers(folder, which):
    family, config = VARIANTS[which]
    config = config | {key: size for key, size in KERNEL_SIZES.items() if config.get(key)}
    model = save_model(folder, family, config=config, **SIZES | {"layers": 4, "head_size": 64})
    dtype = "bf16" if model.architecture.is_recurrent else "fp32"
    with started(model, dtype=dtype) as generator:
        push(generator, model)
        completions = generate(generator, requests())

    def gaps(theirs):
        found = [chosen(their_logits(theirs, PROMPTS[it.request], it.tokens), it.tokens) for it in completions]
        return torch.cat(found)

    ours, exact = torch.tensor([each for it in completions for each in it.log_probs]), gaps(load(model))
    rounding = (gaps(load(model, dtype=DTYPES[dtype])) - exact).abs().mean()
    return float((ours - exact).abs().mean()), float(rounding)


# The compiler refuses those two.
@pytest.mark.parametrize("which", [each for each in VARIANTS if each not in ("moonlight", "sliding qwen3")])
def test_every_kind_of_layer_is_as_near_to_transformers_as_its_dtype_allows(apart, tmp_path, which):
    gap, rounding = apart(other_layers, tmp_path, which)
    assert gap < 1e-5 + 2 * rounding


def prefixes(folder):
    old = small_model(folder / "old", "llama")
    new = perturbed(old, folder / "new")
    with started(old) as generator:
        push(generator, old)
        generate(generator, requests())
        push(generator, new)
        with mock.patch.object(generator.engine, "reset_prefix_cache"):
            stale = generate(generator, requests())[-1]
        assert gap(load(new), PROMPTS[-1], stale.tokens, stale.log_probs) > 0.01, "the prompt should have been cached"
        push(generator, old)
        assert_all_greedy(generator, load(old))

        # A completion that is under way goes on from its tokens, and not from its cache.
        generator.submit(requests()[-1])
        generator.step()
        generator.step()
        push(generator, new, version=1)
        (mixed,) = generate(generator, [])
        early = mixed.versions.count(0)
        assert 0 < early < 8
        assert_greedy(load(new), PROMPTS[-1] + mixed.tokens[:early], mixed.tokens[early:], mixed.log_probs[early:])


def test_nothing_that_older_weights_cached_is_used(apart, tmp_path):
    apart(prefixes, tmp_path)


def missing(folder, family, name, fused):
    model = small_model(folder, family)
    with started(model) as generator:
        with pytest.raises(RunError, match="no weights yet"):
            generate(generator, requests())
        push(generator, model)
        kept = generator._weights
        kept._keepers = [each for each in kept._keepers if name not in each[0].name]
        with pytest.raises(RunError, match=f"leave out some of its `.*{fused}"):
            generate(generator, requests())


@pytest.mark.parametrize(
    ("family", "name", "fused"),
    [("llama", "1.self_attn.v_proj", "1.self_attn.qkv_proj"), ("qwen3_moe", "0.mlp.experts.3.up_proj", "w13_weight")],
)
def test_a_push_that_misses_part_of_a_fused_tensor_is_an_error(apart, tmp_path, family, name, fused):
    apart(missing, tmp_path, family, name, fused)


def padded(folder):
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

    def as_on_blackwell(backend, hidden, width):
        return hidden, width + -width % 128

    with mock.patch.object(method, "unquantized_round_up_hidden_size_and_intermediate_size", as_on_blackwell):
        model = small_model(folder / "whole", "qwen3_moe")
        with started(model) as generator:
            push(generator, model)
            assert_all_greedy(generator, load(model))
        _in_a_world(missing, folder / "part", "qwen3_moe", "0.mlp.experts.3.up_proj", "w13_weight")


def test_padded_experts_are_told_from_missing_ones(apart, tmp_path):
    apart(padded, tmp_path)


def sampled(folder):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    model, ends = small_model(folder, "llama"), list(range(20, 40))
    sampling = Sampling(end_tokens=frozenset(ends), token_limit=200)
    with started(model, sampling) as generator:
        push(generator, model)
        crowd = requests([2**63 - 1, *range(7)], temperature=0.7, min_new_tokens=3, top_p=0.8, top_k=40)
        completions, theirs = generate(generator, crowd), load(model)
        for each in completions:
            logits = their_logits(theirs, PROMPTS[each.request], each.tokens)[:, :200] / 0.7
            logits[:3, ends] = -torch.inf
            logits = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(40)(None, logits))
            torch.testing.assert_close(torch.tensor(each.log_probs), chosen(logits, each.tokens), atol=1e-4, rtol=0)
            assert not set(each.tokens[:-1]) & set(ends)
            assert each.finish_reason == ("stop" if each.tokens[-1] in ends else "length")
        assert {each.finish_reason for each in completions} == {"stop", "length"}
        assert len({tuple(each.tokens) for each in completions}) > 30
        (alone,) = generate(generator, [replace(crowd[2], seeds=[3])])
        assert alone.tokens == completions[2 * 8 + 4].tokens


def test_samples_are_seeded_and_have_the_log_probs_of_the_cut_distribution(apart, tmp_path):
    apart(sampled, tmp_path)


def endings(folder):
    model = small_model(folder, "qwen2")
    whole = load(model).generate(torch.tensor(PROMPTS[:1]), min_new_tokens=8, max_new_tokens=8)[0, -8:].tolist()
    stop = "".join(f"<{token}>" for token in whole[:4])[1:-1]
    with started(model, Sampling(stop=(stop,))) as generator:
        push(generator, model)
        (stopped,) = generate(generator, requests()[:1])
        assert (stopped.tokens, stopped.finish_reason) == (whole[:4], "stop")
        for request in requests(max_new_tokens=30)[1:3]:
            generator.submit(request)
        for _ in range(4):
            generator.step()
        (cut,) = generator.abort(1)
        assert cut.finish_reason == "abort"
        assert_greedy(load(model), PROMPTS[1], cut.tokens, cut.log_probs)
        assert [(each.request, len(each.tokens)) for each in generate(generator, [])] == [(2, 30)]
        assert not generator.engine.has_unfinished_requests()
        for prompt, message in [([], "no tokens"), ([261], "vocabulary has 261"), ([1] * 121, "do not fit in the 128")]:
            with pytest.raises(InputError, match=message):
                generator.submit(Request(id=0, prompt=prompt, seeds=[0], max_new_tokens=8))


def test_stop_texts_aborts_and_requests_that_cannot_be_served(apart, tmp_path):
    apart(endings, tmp_path)


def merged(model, generator, role_dtype="fp32"):
    """transformers' model with the generator's adapters added to its weights, in fp32."""
    theirs, role = load(model), generator._role
    adapters = {slice_.name: tensor.float() for slice_, tensor in generator.weights()}
    for parameter in theirs.parameters():
        parameter.data = parameter.data.to(DTYPES[role_dtype]).float()
    for module, first, second in lora_pairs(model.architecture, role):
        weight = theirs.get_parameter(f"{module}.weight").data
        weight += role.lora.alpha / role.lora.rank * adapters[second] @ adapters[first]
    return theirs


def draw_adapters(generator, scale):
    for slice_, tensor in generator.weights():
        tensor.normal_(0, scale if "lora_B" in slice_.name else 0.1)
    generator.weights_changed(0)


def adapted(folder, family):
    model = small_model(folder, family)
    with started(model, lora=Lora(rank=3, alpha=4.5), park=("weights",)) as generator:
        generator.sleep()
        fill(generator.frozen_weights(), model)
        gaps = []
        for _ in range(2):
            draw_adapters(generator, 0.2)
            gaps.append(assert_all_greedy(generator, merged(model, generator)))
        generator.sleep()
        assert_all_greedy(generator, merged(model, generator))
        last = generate(generator, requests())[-1]
        assert gap(load(model), PROMPTS[-1], last.tokens, last.log_probs) > 0.05, "the adapters should matter"
        return max(gaps)


@pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM has no fp32 LoRA on a GPU")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_each_new_adapter_replaces_the_last(apart, tmp_path, family):
    print(f"{family}: gap {apart(adapted, tmp_path, family):.1e}")


def small_change(folder, scale):
    """The share of an adapter's exact effect on log-probs that reaches vLLM's."""
    model = small_model(folder, "llama")
    torch.manual_seed(1)
    prompts = torch.randint(261, (1500, 6)).tolist()
    firsts = [Request(id=row, prompt=it, seeds=[0], max_new_tokens=1, temperature=0) for row, it in enumerate(prompts)]
    with started(model, lora=Lora(rank=4, alpha=8), dtype="bf16") as generator:
        fill(generator.frozen_weights(), model)
        draw_adapters(generator, 0)
        before, base = generate(generator, firsts), merged(model, generator, "bf16")
        draw_adapters(generator, scale)
        after = generate(generator, firsts)
        exact = merged(model, generator, "bf16")
    same = [(old, new) for old, new in zip(before, after, strict=True) if old.tokens == new.tokens]
    rows, tokens = torch.tensor([prompts[old.request] for old, _ in same]), [old.tokens[0] for old, _ in same]
    with torch.no_grad():
        start, wanted = (chosen(each(rows).logits[:, -1], tokens) for each in (base, exact))
    seen, wanted = torch.tensor([new.log_probs[0] - old.log_probs[0] for old, new in same]), wanted - start
    return float(seen @ wanted / (wanted @ wanted))


def test_an_adapter_has_its_effect_in_bf16(apart, tmp_path):
    assert apart(small_change, tmp_path, 3e-3) == pytest.approx(1, abs=0.1)


def known_settings():
    from vllm import EngineArgs
    from vllm.config.kernel import validate_moe_backend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    assert set(SETTABLE["attention_backend"]) <= set(AttentionBackendEnum.__members__)
    for name in SETTABLE["moe_backend"]:
        validate_moe_backend(name)
    return {each.name for each in fields(EngineArgs)}


def test_the_settings_that_the_compiler_knows_are_vllms(apart):
    assert {*SETTABLE, *RESERVED} <= apart(known_settings)
