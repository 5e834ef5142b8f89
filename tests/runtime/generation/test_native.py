"""The native engine against transformers, under layouts, cache budgets and each of its paths."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from distrl.compiler.plan.kernels import Kernels
from distrl.compiler.plan.roles import Generation
from distrl.runtime.generation.protocol import Request, Sampling
from distrl.runtime.kernels.paged_attention import PlainPagedAttention
from tests.runtime.engine import reference
from tests.runtime.generation import jobs
from tests.support.engines import FAMILIES, make_role
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
# The prompts begin alike, and end before, at and after the end of a page.
REQUESTS = [
    Request(
        id=number,
        prompt=[place * 13 % 101 for place in range(length)],
        seeds=range(100 * length, 100 * length + count),
        max_new_tokens=24,
        temperature=0.8,
    )
    for number, (length, count) in enumerate([(5, 4), (1, 2), (37, 3), (9, 0), (16, 4), (32, 2)])
]
SIZES = {"hidden": 64, "head_size": 16}  # the least that the CPU's own kernels take
SAMPLING = Sampling(end_tokens=frozenset(range(0, 101, 20)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: reference.save_model(tmp_path_factory.mktemp(family), family, **SIZES))


def each_with(**changes):
    return [replace(request, **changes) for request in REQUESTS]


def generator_role(model, cache_tokens=4096, **layout):
    return make_role(model, "generator", generation=Generation(max_new_tokens=24, cache_tokens=cache_tokens), **layout)


def generate(model, sampling=SAMPLING, requests=REQUESTS, path=None, preempts=None, **settings):
    role = generator_role(model, **settings)
    shares, preemptions = zip(*run_ranks(role.parallel.world, jobs.complete, role, model, requests, sampling, path))  # noqa: B905
    assert preempts is None or any(preemptions) == preempts
    return sorted((each for share in shares for each in share), key=lambda each: (each.request, each.index))


def tokens(completions):
    return [completion.tokens for completion in completions]


def assert_log_probs(model, completions, sampling=SAMPLING, requests=REQUESTS, tolerance=1e-4):
    module, by_id = reference.load(model), {request.id: request for request in requests}
    assert [(it.request, it.index) for it in completions] == [
        (it.id, n) for it in requests for n in range(len(it.seeds))
    ]
    for completion in completions:
        request = by_id[completion.request]
        whole = torch.tensor([request.prompt + completion.tokens])
        logits = module(whole).logits[0, len(request.prompt) - 1 : -1].detach() / (request.temperature or 1)
        logits[: request.min_new_tokens, sorted(sampling.end_tokens)] = -torch.inf
        logits = TopKLogitsWarper(request.top_k or 101)(None, logits[:, : sampling.token_limit])
        log_probs = TopPLogitsWarper(request.top_p)(None, logits).log_softmax(1)
        expected = log_probs[range(len(completion.tokens)), completion.tokens]
        torch.testing.assert_close(torch.tensor(completion.log_probs), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_families_with_and_without_tp(saved, family):
    alone, sharded = generate(saved(family), preempts=False), generate(saved(family), tp=2)
    assert_log_probs(saved(family), alone)
    assert_log_probs(saved(family), sharded)
    assert tokens(alone) == tokens(sharded)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"cache_tokens": 61, "preempts": True}),
        ("llama", {"cache_tokens": 80, "preempts": True}),
        ("llama", {"path": "plain"}),
        ("qwen3", {"path": "graphs"}),
        ("gpt2", {"path": "graphs", "cache_tokens": 80, "preempts": True}),
        ("llama", {"tp": 4}),
        ("llama", {"dp": 2, "cache_tokens": 64}),
        ("mixtral", {"dp": 2, "ep": 2, "cache_tokens": 64}),
        ("mixtral", {"tp": 2, "ep": 2}),
        ("qwen3_moe", {"dp": 2, "tp": 2, "ep": 2, "expert_tp": 2}),
    ],
    ids=str,
)
def test_tokens_depend_on_the_seed_alone(saved, family, settings):
    completions = generate(saved(family), **settings)
    assert tokens(completions) == tokens(generate(saved(family)))
    assert_log_probs(saved(family), completions)


@pytest.mark.parametrize(("family", "fused"), [("llama", True), ("qwen2", True), ("qwen3", True), ("gpt2", False)])
def test_dense_models_bypass_megatrons_layers_on_a_cpu(saved, family, fused):
    [(counts, _, _)] = run_ranks(
        1, jobs.tokens_computed, generator_role(saved(family)), saved(family), REQUESTS[0], None
    )
    assert (not any(counts)) == (fused and not torch.cuda.is_available())


def test_bf16_stays_near_fp32(saved):
    assert_log_probs(saved("llama"), generate(saved("llama"), dtype="bf16", cache_tokens=96), tolerance=0.15)


def test_completions_that_begin_alike_and_then_part(saved):
    sampling, requests = Sampling(), each_with(top_k=2)
    completions = generate(saved("llama"), sampling, requests)
    assert len({each[0] for each in tokens(completions[:4])}) < len(set(map(tuple, tokens(completions[:4]))))
    assert_log_probs(saved("llama"), completions, sampling, requests)


def test_greedy_is_transformers_greedy_beside_requests_that_sample(saved):
    requests = [replace(it, temperature=0) if it.id == 2 else it for it in REQUESTS]
    completions = generate(saved("qwen2"), Sampling(), requests)
    assert_log_probs(saved("qwen2"), completions, Sampling(), requests)
    prompt = torch.tensor([REQUESTS[2].prompt])
    expected = reference.load(saved("qwen2")).generate(prompt, max_new_tokens=24, do_sample=False, eos_token_id=None)
    assert [it.tokens for it in completions if it.request == 2] == [expected[0, prompt.shape[1] :].tolist()] * 3


def test_a_completion_ends_at_its_first_end_token(saved):
    completions = generate(saved("llama"))
    assert {each.finish_reason for each in completions} == {"stop", "length"}
    for each in completions:
        *body, last = each.tokens
        assert not SAMPLING.end_tokens & set(body)
        assert (each.finish_reason == "stop") == (last in SAMPLING.end_tokens)
        assert each.finish_reason == "stop" or len(each.tokens) == 24


def test_log_probs_are_of_the_distribution_that_the_limits_leave(saved):
    sampling, requests = replace(SAMPLING, token_limit=41), each_with(min_new_tokens=6, top_k=20, top_p=0.9)
    assert min(map(len, tokens(generate(saved("llama"), sampling)))) < 7
    completions = generate(saved("llama"), sampling, requests)
    assert min(map(len, tokens(completions))) >= 7
    assert max(map(max, tokens(completions))) < 41
    assert_log_probs(saved("llama"), completions, sampling, requests)


@pytest.mark.parametrize("path", [None, "graphs"])
def test_a_stop_text_may_span_tokens(saved, path):
    whole = generate(saved("llama"), Sampling())
    text = jobs.spelled(whole[0].tokens[2:4])[1:-1]
    stopped = generate(saved("llama"), Sampling(stop=(text,)), path=path)
    assert (stopped[0].tokens, stopped[0].finish_reason) == (whole[0].tokens[:4], "stop")
    assert [it for it in tokens(whole) if text not in jobs.spelled(it)] == [
        it.tokens for it in stopped if it.finish_reason == "length"
    ]


def test_no_requests(saved):
    assert generate(saved("llama"), requests=[]) == []


def test_a_prompt_that_cannot_fit_is_refused(saved):
    with pytest.raises(RuntimeError, match=r"InputError: a prompt of 37 tokens and 24 new .* `cache_tokens` = 60"):
        generate(saved("llama"), cache_tokens=60)


def test_later_requests_reuse_prefixes_until_the_weights_change(saved):
    model, request = saved("llama"), replace(REQUESTS[2], seeds=[1], max_new_tokens=13)
    [(counts, (first, again, following), (fresh,))] = run_ranks(
        1, jobs.tokens_computed, generator_role(model), model, request, PlainPagedAttention()
    )
    # Two pages of the prompt are reused, and then a third that the answer filled. Each decodes 12 tokens.
    assert counts == [37 + 12, 5 + 12, 2 + 12, 50 + 12]
    assert (tokens(again), tokens(following)) == (tokens(first), tokens(fresh))
    assert_log_probs(model, following, requests=[replace(request, prompt=request.prompt + first[0].tokens)])


def test_an_abort_gives_what_there_is_and_the_rest_outlives_sleep_and_new_weights(saved):
    model = saved("llama")
    whole = generate(model, Sampling())
    [(early, aborted, rest, pages)] = run_ranks(1, jobs.interrupted, generator_role(model), model, REQUESTS, 5)
    assert not early
    assert sorted((it.index, it.tokens, it.finish_reason) for it in aborted) == [
        (it.index, it.tokens[:5], "abort") for it in whole[:4]
    ]
    assert tokens(rest) == tokens(whole[4:])
    assert {tuple(it.versions) for it in rest} == {(0,) * 5 + (5,) * 19}
    assert pages == 4096 // 16


def test_graphs_are_reused_and_follow_weights_that_have_moved(saved):
    model = saved("llama")
    short, long = (replace(REQUESTS[0], max_new_tokens=new) for new in (2, 17))
    rounds, of_short = (run_ranks(1, jobs.with_graphs, generator_role(model), model, it)[0] for it in (long, short))
    assert [captures for _, captures, _ in rounds] == [1, 1, 2]
    for completions, _, _ in rounds:
        assert_log_probs(model, completions, requests=[long])
    # The host reads the device as often for 16 decoding steps as for one.
    assert rounds[1][2] == of_short[1][2]


@pytest.mark.parametrize("layout", [{}, {"tp": 2}], ids=str)
def test_a_sharing_generator_follows_its_policy(saved, layout):
    model = saved("llama")
    roles = make_role(model, **layout), make_role(model, "generator", **layout)
    before, after, trainers = run_ranks(roles[0].parallel.world, jobs.share, *roles, model, REQUESTS[2], SAMPLING)[0]
    assert tokens(before) != tokens(after)
    torch.testing.assert_close([torch.tensor(each.log_probs) for each in after], trainers, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"cache_tokens": 80}),
        ("gpt2", {"tp": 2, "park": ("weights",)}),
        ("mixtral", {"tp": 2, "expert_tp": 2}),
        ("qwen3_moe", {"dp": 2, "ep": 2}),
        ("llama", {"kernels": Kernels()}),
    ],
    ids=str,
)
@pytest.mark.long
def test_a_gpu_draws_a_cpus_tokens_before_and_after_sleeping(saved, family, settings):
    role = generator_role(saved(family), **{"kernels": Kernels(varlen_attention=True, fused=True)} | settings)
    arguments = role, saved(family), REQUESTS[1:3], SAMPLING
    shares = run_ranks(role.parallel.world, jobs.twice, *arguments, simulated=True)
    for turn in range(2):
        completions = sorted((each for share, _ in shares for each in share[turn]), key=lambda it: it.request)
        assert tokens(completions) == tokens(generate(saved(family), requests=REQUESTS[1:3]))
        assert_log_probs(saved(family), completions, requests=REQUESTS[1:3])


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "ep": 2}], ids=str)
@pytest.mark.long
def test_a_mixture_decodes_in_graphs_that_outlast_its_cache(saved, layout):
    kernels, model = Kernels(varlen_attention=True, fused=True, grouped_experts=True), saved("qwen3_moe")
    grouped, each = (
        generator_role(model, dtype="bf16", kernels=replace(kernels, grouped_experts=it), **layout)
        for it in (True, False)
    )
    (turns, captures), (expected, none) = (
        run_ranks(it.parallel.world, jobs.twice, it, model, REQUESTS[:1], Sampling(), simulated=True)[0]
        for it in (grouped, each)
    )
    assert (captures, none) == ([1, 1], [0, 0])
    assert tokens(turns[0]) == tokens(turns[1]) == tokens(expected[0])
