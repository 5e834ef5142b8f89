"""A real model: the trainer agrees with transformers, and the generator with the trainer."""

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from distrl.compiler.families.registry import read_config
from distrl.compiler.plan.model import Model
from distrl.runtime.generation.protocol import Request, Sampling
from tests.runtime.engine import jobs, reference
from tests.runtime.generation.jobs import complete, sampled_rows
from tests.support.engines import make_role
from tests.support.ranks import run_ranks

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_log_probs():
    model = Model(architecture=read_config(AutoConfig.from_pretrained(SOURCE).to_dict()), source=SOURCE)
    prompt = AutoTokenizer.from_pretrained(SOURCE)("What is 17 + 25? Answer with the number.").input_ids
    request = Request(id=0, prompt=prompt, seeds=range(3), max_new_tokens=6, temperature=0.9)
    ((completions, _),) = run_ranks(1, complete, make_role(model, "generator"), model, [request], Sampling())
    rows = sampled_rows(request, completions)
    (trainers,) = run_ranks(1, jobs.infer, make_role(model, micro_batch=3), model, rows, 0.9)
    module = reference.load(model)
    torch.testing.assert_close(trainers, [reference.score(module, row, 0.9)[0] for row in rows], atol=1e-3, rtol=0)
    torch.testing.assert_close([torch.tensor(each.log_probs) for each in completions], trainers, atol=2e-4, rtol=0)
