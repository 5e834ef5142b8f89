from dataclasses import replace

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from distrl.runtime.generation.native.sampler import Draws, Sampler
from distrl.runtime.generation.protocol import Request, Sampling

DRAWS = 4000
CPU = torch.device("cpu")


def draw_many(logits, temperature=1.0, along="seeds", top_k=0, top_p=1.0, **settings):
    """With many seeds, or with one seed at many places."""
    request = Request(id=0, prompt=[0], seeds=range(DRAWS), max_new_tokens=DRAWS, temperature=temperature)
    request = replace(request, top_k=top_k, top_p=top_p)
    samples = [(request, number, 0) if along == "seeds" else (request, 0, number) for number in range(DRAWS)]
    sampler = Sampler(Sampling(**settings), logits.shape[1], CPU)
    return sampler.draw(logits.repeat(DRAWS, 1), Draws.of(samples, CPU))


@pytest.mark.parametrize("along", ["seeds", "places"])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (4, 1.0), (0, 0.7), (5, 0.8), (0, 1e-6), (10_000, 1.0)])
def test_frequencies_follow_the_distribution_of_transformers(top_k, top_p, along):
    logits = torch.full((1, 700), -20.0)
    logits[0, [3, 4, 255, 256, 511, 600, 699]] = torch.tensor([1.0, 0.2, 0.6, 0.0, 0.9, -0.5, 0.4])
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 700)(None, logits / 0.7))
    expected = kept.softmax(1)[0]
    tokens, log_probs = draw_many(logits, 0.7, along, top_k=top_k, top_p=top_p)
    torch.testing.assert_close(log_probs, expected[tokens].log())
    torch.testing.assert_close(tokens.bincount(minlength=700) / DRAWS, expected, atol=0.025, rtol=0)


@pytest.mark.parametrize("along", ["seeds", "places"])
def test_neighbouring_draws_are_independent(along):
    tokens, _ = draw_many(torch.zeros(1, 4), along=along)
    pairs = (4 * tokens[:-1] + tokens[1:]).bincount() / (DRAWS - 1)
    torch.testing.assert_close(pairs, torch.full((16,), 1 / 16), atol=0.015, rtol=0)


def test_rounding_hardly_ever_changes_a_token():
    logits, noise = torch.randn(2, 1, 3000, generator=torch.Generator().manual_seed(0))
    assert (draw_many(logits)[0] != draw_many(logits + 1e-4 * noise)[0]).sum() <= 2


@pytest.mark.parametrize("temperature", [0, 1])
def test_diverged_logits_give_a_real_token_and_show_in_its_log_prob(temperature):
    tokens, log_probs = draw_many(torch.tensor([[0.0, torch.nan]]), temperature)
    assert tokens.max() < 2
    assert log_probs.isnan().all()


def test_requests_of_one_batch_have_cuts_of_their_own():
    logits = torch.randn(1, 50, generator=torch.Generator().manual_seed(0))
    requests = [
        Request(id=0, prompt=[0], seeds=[7], max_new_tokens=9, **it) for it in ({"top_k": 2}, {"top_p": 0.5}, {})
    ]
    samples, sampler = [(it, 0, drawn) for drawn in range(9) for it in requests], Sampler(Sampling(), 50, CPU)
    alone = [sampler.draw(logits.clone(), Draws.of([each], CPU)) for each in samples]
    together = sampler.draw(logits.repeat(len(samples), 1), Draws.of(samples, CPU))
    torch.testing.assert_close(together, tuple(map(torch.cat, zip(*alone, strict=True))))
