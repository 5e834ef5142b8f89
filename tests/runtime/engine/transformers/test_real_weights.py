"""Published weights outside our families, beside plain transformers."""

from dataclasses import replace

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from distrl.compiler.plan.roles import Optimizer
from distrl.runtime.hub import Repository
from distrl.runtime.sequences import Row
from tests.runtime.engine import reference
from tests.runtime.engine.jobs import row_loss
from tests.runtime.engine.transformers import jobs, models
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.long


@pytest.mark.parametrize("source", ["ibm-granite/granite-4.0-350m", "EleutherAI/pythia-160m"])
def test_an_update_equals_plain_transformers(source):
    folder = snapshot_download(
        source,
        revision=Repository(source).find("config.json").parent.name,
        allow_patterns=["*.json", "*.safetensors", "*.txt"],
    )
    encode = transformers.AutoTokenizer.from_pretrained(folder).encode
    prompt = encode("Question: What is 5 + 3?\nAnswer:")
    texts = [torch.tensor(prompt + encode(reply)) for reply in (" 8", " 9, I think")]
    rows = [Row(it, torch.arange(len(it)) >= len(prompt), 0, len(prompt)) for it in texts]
    model, optimizer = models.model_at(folder), Optimizer(lr=2e-5)
    role = jobs.trained_role(model)
    role = replace(role, training=replace(role.training, optimizer=optimizer))
    ((before, norm, after),) = run_ranks(1, jobs.one_update, role, model, rows, timeout=400)
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    torch.testing.assert_close(before, models.scores(module, rows), atol=5e-3, rtol=0)
    sum(row_loss(reference.score(module, row)[0], None) for row in rows).backward()
    assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(module.parameters(), optimizer.clip).item(), rel=5e-3)
    torch.optim.AdamW(module.parameters(), optimizer.lr, weight_decay=0, fused=True).step()
    expected = models.scores(module, rows)
    print(f"{source}: moved by {(expected - before).abs().max():.2f}, off by {(expected - after).abs().max():.1e}")
    assert (after - expected).abs().max() < 0.02 * (expected - before).abs().max()
