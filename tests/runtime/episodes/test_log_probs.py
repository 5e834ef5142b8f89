"""The trainer's log-probs equal the sampler's, with thinking, parallel calls and edited history."""

from dataclasses import replace

import pytest
import torch

from distrl.compiler.plan.roles import Generation
from tests.runtime.engine import reference
from tests.runtime.episodes import jobs
from tests.runtime.episodes.families import FAMILIES
from tests.runtime.episodes.support import ROOMS, Stage, role_in
from tests.runtime.episodes.test_endpoint import EDITING, agent
from tests.runtime.episodes.test_templates import script_of
from tests.support.engines import make_role
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [it if it == "qwen3" else pytest.param(it, marks=pytest.mark.long) for it in FAMILIES])
def test_the_trainer_and_transformers_give_the_samplers_log_probs(tmp_path, name):
    model, stage = reference.save_model(tmp_path / "model", "llama", vocab=320, context=8192), Stage(tmp_path, name)
    sampling = make_role(model, "generator", generation=Generation(max_new_tokens=400, cache_tokens=8192))
    policy = replace(make_role(model), micro_batch=None, micro_tokens=8192)
    environments = [role_in(tmp_path, ROOMS, ["room_of"], "Chatty"), agent(stage, EDITING)]
    arguments = policy, sampling, model, stage, environments, script_of(name)[1]
    ((episodes, rows, scores),) = run_ranks(1, jobs.play_and_score, *arguments, on_cpu=True)
    assert [len(it.segments) for it in episodes] == [FAMILIES[name].segments, 2]
    sampled, module = torch.tensor([each for it in episodes for each in it.log_probs]), reference.load(model)
    torch.testing.assert_close(torch.cat(scores), sampled, atol=1e-4, rtol=0)
    with torch.no_grad():
        plain = torch.cat([reference.score(module, row, 1.0)[0] for row in rows])
    torch.testing.assert_close(plain, sampled, atol=1e-4, rtol=0)
