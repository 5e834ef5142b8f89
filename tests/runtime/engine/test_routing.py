"""Replaying the sampler's experts, and counting the experts' loads."""

from dataclasses import replace

import pytest
import torch

from distrl.compiler.plan.roles import Generation
from distrl.runtime.generation.protocol import Request, Sampling
from tests.runtime.engine import jobs, reference
from tests.runtime.engine.test_training import ROWS, name, train, trainer
from tests.runtime.engine.variants import VARIANTS
from tests.runtime.generation import jobs as sampling
from tests.support.engines import make_role
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
LAYOUTS = [{}, {"tp": 2, "pp": 2, "ep": 2, "recompute": "full"}, {"dp": 2, "cp": 2, "micro_tokens": 1000}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reference.save_model(tmp_path_factory.mktemp("glm"), "glm4_moe", config=VARIANTS["glm4_moe"][1])


def routers(module):
    return [layer.mlp.gate for layer in module.model.layers if hasattr(layer.mlp, "gate")]


def their_experts(module, tokens):
    """Sorted, as [tokens, layers, top k]."""
    found = []
    hooks = [each.register_forward_hook(lambda _, __, output: found.append(output[2])) for each in routers(module)]
    module(tokens[None])
    for hook in hooks:
        hook.remove()
    return torch.stack(found, 1).sort().values


@pytest.mark.parametrize(("layout", "path"), [({}, "graphs"), ({"tp": 2, "ep": 2}, None)], ids=["graphs", "ep"])
def test_samples_carry_the_experts_of_all_their_tokens(model, layout, path):
    """The requests share cached pages, and the cache is small enough to preempt some."""
    requests = [Request(id=n, prompt=list(range(33 + n)), seeds=range(3), max_new_tokens=20) for n in range(3)]
    generation = Generation(max_new_tokens=20, cache_tokens=96, replay_routing=True)
    role, theirs = make_role(model, "generator", generation=generation, **layout), reference.load(model)
    if path:  # a graph cannot hold a product for each expert
        role = replace(
            role, parts=(replace(role.parts[0], kernels=replace(role.parts[0].kernels, grouped_experts=True)),)
        )
    ends = Sampling(end_tokens=frozenset(range(4)))
    completions, preemptions = run_ranks(role.parallel.world, sampling.complete, role, model, requests, ends, path)[0]
    assert preemptions
    assert len({len(each.tokens) for each in completions}) > 1
    for each in completions:
        read = torch.tensor(requests[each.request].prompt + each.tokens[:-1])
        assert torch.equal(each.experts.sort().values.long(), their_experts(theirs, read))


def dictated(tokens, layer):
    """Experts that no router would choose."""
    return torch.stack([(tokens + layer) % 4, (tokens + layer + 1 + tokens % 3) % 4], 1)


@pytest.mark.parametrize("layout", LAYOUTS, ids=name)
def test_the_trainer_uses_the_given_experts_and_still_trains_the_router(model, layout, monkeypatch):
    theirs, seen = reference.load(model), []
    theirs.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    for layer, router in enumerate(routers(theirs)):

        def overrule(_, __, output, layer=layer):
            weights = output[0].sigmoid().gather(1, experts := dictated(seen[-1], layer))
            return output[0], weights / weights.sum(1, keepdim=True), experts

        router.register_forward_hook(overrule)
    monkeypatch.setattr(reference, "load", lambda *_: theirs)
    rows = [replace(it, experts=torch.stack([dictated(it.tokens[:-1], n) for n in range(2)], 1).short()) for it in ROWS]
    reference.assert_same(train(model, rows=rows, **layout), reference.train(model, rows), 2e-4)


@pytest.mark.parametrize("layout", LAYOUTS, ids=name)
def test_loads_count_each_target_once_under_every_layout(model, layout):
    theirs = reference.load(model)
    chosen = torch.cat([their_experts(theirs, row.tokens[:-1])[row.targets[1:]] for row in ROWS])
    expected = torch.stack([layer.flatten().bincount(minlength=4) for layer in chosen.unbind(1)])
    role = trainer(model, **layout)
    assert all(torch.equal(each, expected) for each in run_ranks(role.parallel.world, jobs.loads, role, model, ROWS))
