"""Generation against transformers, under layouts and cache budgets."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from distrl.compiler.plan.roles import Generation
from distrl.runtime.sequences import Request, Sampling
from tests.runtime.engine import jobs, reference
from tests.support.engines import FAMILIES, make_role
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
REQUESTS = [
    Request(torch.arange(length) * 13 % 101, range(100 * length, 100 * length + count))
    for length, count in [(5, 4), (1, 2), (21, 3), (9, 0), (6, 4)]
]
SAMPLING = Sampling(max_new_tokens=10, temperature=0.8, end_tokens=frozenset(range(0, 101, 8)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: reference.save_model(tmp_path_factory.mktemp(family), family))


def generate(model, sampling=SAMPLING, requests=REQUESTS, cache_tokens=4096, **layout):
    generation = Generation(max_new_tokens=sampling.max_new_tokens, cache_tokens=cache_tokens)
    role = make_role(model, "generator", generation=generation, **layout)
    shares, dp = dict(run_ranks(role.parallel.world, jobs.generate, role, model, requests, sampling)), role.parallel.dp
    return [shares[index % dp][index // dp] for index in range(len(requests))]


def tokens(groups):
    return [completion.tokens.tolist() for group in groups for completion in group]


def assert_log_probs(model, groups, temperature=SAMPLING.temperature):
    module = reference.load(model)
    for request, group in zip(REQUESTS, groups, strict=True):
        assert len(group) == len(request.seeds)
        for completion, row in zip(group, jobs.sampled_rows(request, group), strict=True):
            expected, _ = reference.score(module, row, temperature)
            torch.testing.assert_close(completion.log_probs, expected, atol=1e-4, rtol=0)


def assert_cut_log_probs(model, groups, sampling):
    module = reference.load(model)
    for request, group in zip(REQUESTS, groups, strict=True):
        for completion in group:
            whole = torch.cat([request.prompt, completion.tokens])
            logits = module(whole[None]).logits[0, len(request.prompt) - 1 : -1].detach() / sampling.temperature
            logits[: sampling.min_new_tokens, sorted(sampling.end_tokens)] = -torch.inf
            logits = TopKLogitsWarper(sampling.top_k)(None, logits[:, : sampling.token_limit])
            log_probs = TopPLogitsWarper(sampling.top_p)(None, logits).log_softmax(1)
            expected = log_probs.gather(1, completion.tokens[:, None])[:, 0]
            torch.testing.assert_close(completion.log_probs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_families_with_and_without_tp(saved, family):
    alone, sharded = generate(saved(family)), generate(saved(family), tp=2)
    assert_log_probs(saved(family), alone)
    assert_log_probs(saved(family), sharded)
    assert tokens(alone) == tokens(sharded)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"cache_tokens": 31}),
        ("llama", {"cache_tokens": 60}),
        ("llama", {"tp": 4}),
        ("llama", {"dp": 2, "cache_tokens": 45}),
        ("mixtral", {"dp": 2, "ep": 2}),
        ("mixtral", {"tp": 2, "ep": 2}),
        ("qwen3_moe", {"dp": 2, "tp": 2, "ep": 2, "expert_tp": 2}),
    ],
    ids=str,
)
def test_tokens_depend_on_the_seed_alone(saved, family, settings):
    groups = generate(saved(family), **settings)
    assert tokens(groups) == tokens(generate(saved(family)))
    assert_log_probs(saved(family), groups)


def test_completions_that_begin_alike_and_then_part(saved):
    sampling = replace(SAMPLING, top_k=2, end_tokens=frozenset())
    groups = generate(saved("llama"), sampling)
    assert len({each[0] for each in tokens(groups[:1])}) < len(set(map(tuple, tokens(groups[:1]))))
    assert_cut_log_probs(saved("llama"), groups, sampling)


def test_greedy_is_transformers_greedy(saved):
    groups = generate(saved("qwen2"), Sampling(max_new_tokens=6, temperature=0))
    assert_log_probs(saved("qwen2"), groups, temperature=1)
    prompt = REQUESTS[2].prompt[None]
    expected = reference.load(saved("qwen2")).generate(prompt, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert tokens(groups[2:3]) == [expected[0, prompt.shape[1] :].tolist()] * 3


def test_a_completion_ends_at_its_first_end_token(saved):
    completions = [each for group in generate(saved("llama")) for each in group]
    assert {each.finished for each in completions} == {True, False}
    for each in completions:
        *body, last = each.tokens.tolist()
        assert not SAMPLING.end_tokens & set(body)
        assert each.finished == (last in SAMPLING.end_tokens)
        assert each.finished or len(each.tokens) == SAMPLING.max_new_tokens


def test_log_probs_are_of_the_distribution_that_the_limits_leave(saved):
    sampling = replace(SAMPLING, min_new_tokens=4, token_limit=40, top_k=20, top_p=0.9)
    groups = generate(saved("llama"), sampling)
    assert min(map(len, tokens(groups))) == 5
    assert max(map(max, tokens(groups))) < 40
    assert_cut_log_probs(saved("llama"), groups, sampling)


def test_a_stop_condition_cuts_completions_short(saved):
    stopped = generate(saved("llama"), replace(SAMPLING, should_stop=jobs.has_three_tokens))
    assert tokens(stopped) == [each[:3] for each in tokens(generate(saved("llama")))]
    assert all(completion.finished for group in stopped for completion in group)


def test_no_requests(saved):
    assert generate(saved("llama"), requests=[]) == []


def test_a_prompt_that_cannot_fit_is_refused(saved):
    with pytest.raises(RuntimeError, match=r"InputError: a prompt of 21 tokens and 10 new .* `cache_tokens` = 30"):
        generate(saved("llama"), cache_tokens=30)


@pytest.mark.parametrize("layout", [{}, {"tp": 2}], ids=str)
def test_a_sharing_generator_follows_its_policy(saved, layout):
    model = saved("llama")
    roles = make_role(model, **layout), make_role(model, "generator", **layout)
    before, after, trainers = run_ranks(roles[0].parallel.world, jobs.share, *roles, model, REQUESTS[0], SAMPLING)[0]
    assert tokens([before]) != tokens([after])
    torch.testing.assert_close([each.log_probs for each in after], trainers, atol=1e-4, rtol=0)
