"""Each kind of layer against transformers: in training under the layouts, in sampling, in a resume and in an export."""

from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from distrl.compiler.estimate.parameters import count_parameters
from distrl.compiler.plan.kernels import Kernels
from distrl.compiler.plan.roles import Generation, Lora
from distrl.runtime.generation.protocol import Request, Sampling
from distrl.runtime.sequences import Row
from distrl.runtime.weights.export import export, export_adapter
from tests.runtime.engine import jobs, reference
from tests.runtime.engine.test_training import ROWS, expected, name, train, trainer
from tests.runtime.engine.variants import VARIANTS
from tests.runtime.generation import jobs as sampling
from tests.support.engines import make_role
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
NEW_KINDS = ("glm4_moe", "deepseek_v3", "qwen3_5_moe")
PROMPTS = [torch.randint(101, (length,), generator=torch.Generator().manual_seed(length)) for length in (1, 7, 19)]


def spread(model):
    return {"tp": 2, "pp": 2, "micro_tokens": 1000} | ({"ep": 2} if model.shape.experts else {})


@pytest.mark.parametrize("which", VARIANTS)
def test_training_alone_and_under_tp_pp_and_ep(saved, which):
    model = saved(which)
    counted = sum(it.numel() for key, it in reference.load(model).named_parameters() if "visual" not in key)
    assert count_parameters(model.architecture) == counted
    reference.assert_same(train(model), expected(model), 2e-4)
    reference.assert_same(train(model, **spread(model)), expected(model), 2e-4)


@pytest.mark.parametrize(
    ("which", "layout"),
    [
        ("mistral", {"cp": 2, "micro_tokens": 1000, "recompute": "selective"}),
        ("glm4_moe", {"dp": 2, "pp": 2, "ep": 2, "distributed_optimizer": True, "recompute": "full"}),
        ("deepseek_v3", {"tp": 2, "cp": 2, "ep": 2, "expert_tp": 2, "recompute": "full"}),
        ("qwen3_5_moe", {"tp": 4, "ep": 4, "recompute": "full"}),
        ("qwen3_next", {"dp": 2, "pp": 2, "vpp": 2, "distributed_optimizer": True}),
    ],
    ids=name,
)
@pytest.mark.long
def test_further_layouts(saved, which, layout):
    reference.assert_same(train(saved(which), **layout), expected(saved(which)), 2e-4)


def test_no_state_leaks_between_long_rows_that_part_anywhere(saved):
    model, generator = saved("qwen3_5"), torch.Generator().manual_seed(0)
    trunk, rows = torch.randint(101, (200,), generator=generator), []
    for group, common, length in [(0, 3, 150), (0, 64, 70), (0, 65, 66), (0, 129, 200), (0, 200, 200), (1, 2, 3)]:
        tokens = torch.cat([trunk[:common], torch.randint(101, (length - common,), generator=generator)])
        rows.append(Row(tokens, torch.arange(length) >= 2, group, 2))
    reference.assert_same(train(model, rows=rows, micro_tokens=1000), reference.train(model, rows), 3e-4)


@pytest.mark.parametrize("which", NEW_KINDS)
def test_the_gpu_path_on_the_simulated_device(saved, which):
    model = saved(which)
    role = trainer(model, kernels=Kernels(varlen_attention=True, fused=True, sliced_logits=True), micro_tokens=1000)
    (record,) = run_ranks(1, jobs.train, role, model, ROWS, simulated=True)
    reference.assert_same(record, expected(model), 3e-4)


@pytest.mark.parametrize("which", NEW_KINDS)
def test_bf16_is_as_near_to_fp32_as_transformers_own(saved, which):
    model = saved(which)
    narrow = reference.load(model, dtype=torch.bfloat16)
    theirs = torch.cat([reference.score(narrow, row)[0].detach() for row in ROWS])
    record, exact = train(model, dtype="bf16"), expected(model)
    assert (record.before - exact.before).abs().median() < 1.5 * (theirs - exact.before).abs().median()
    assert record.norms[0] == pytest.approx(exact.norms[0], rel=0.15)


@pytest.mark.parametrize("which", VARIANTS)
def test_samples_have_transformers_log_probs(saved, which):
    """The cache is small, so rows are preempted and slots are used again."""
    model, theirs = saved(which), reference.load(saved(which))
    requests = [
        Request(id=number, prompt=prompt.tolist(), seeds=range(4), max_new_tokens=20, temperature=jobs.TEMPERATURE)
        for number, prompt in enumerate([*PROMPTS, PROMPTS[-1]])
    ]
    tokens = []
    for layout in [{}, {"tp": 2} | ({"ep": 2} if model.shape.experts else {})]:
        generation = Generation(max_new_tokens=20, cache_tokens=4096 if layout else 96)
        role = make_role(model, "generator", generation=generation, **layout)
        completions, preemptions = run_ranks(role.parallel.world, sampling.complete, role, model, requests, Sampling())[
            0
        ]
        assert bool(preemptions) != bool(layout)
        tokens.append([each.tokens for each in completions])
    for each in completions:
        (row,) = sampling.sampled_rows(requests[each.request], [each])
        torch.testing.assert_close(torch.tensor(each.log_probs), reference.score(theirs, row)[0], atol=2e-4, rtol=0)
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize(("which", "experts"), [("mistral", 0), ("qwen3_5", 0), ("glm4_moe_lite", 1)])
def test_decoding_in_graphs_on_the_simulated_device_across_a_sleep(saved, which, experts):
    model, theirs = saved(which), reference.load(saved(which))
    requests = [Request(id=n, prompt=it.tolist(), seeds=range(3), max_new_tokens=20) for n, it in enumerate(PROMPTS)]
    role = make_role(
        model, "generator", kernels=Kernels(fused=True, grouped_experts=True), dtype="bf16" if experts else "fp32"
    )
    ends = Sampling(end_tokens=frozenset(range(4)))
    ((turns, captures),) = run_ranks(1, sampling.twice, role, model, requests, ends, simulated=True)
    assert turns[0] == turns[1]
    assert captures[0]
    rows = [sampling.sampled_rows(requests[each.request], [each])[0] for each in turns[1]]
    exact = torch.cat([reference.score(theirs, row, 1.0)[0] for row in rows])
    gaps = (torch.tensor([it for each in turns[1] for it in each.log_probs]) - exact).abs()
    assert gaps.median() < 0.03 if experts else gaps.max() < 2e-4


@pytest.mark.parametrize("which", VARIANTS)
def test_a_resume_under_another_layout_and_its_export(saved, which, tmp_path):
    model = saved(which)
    first, second = trainer(model, **spread(model)), trainer(model, dp=2, distributed_optimizer=True)
    run_ranks(4, jobs.resume_step_and_save, first, model, ROWS, None, tmp_path / "1")
    after, *_ = run_ranks(2, jobs.resume_step_and_save, second, model, ROWS, tmp_path / "1", tmp_path / "2")
    torch.testing.assert_close(after, expected(model).after, atol=4e-4, rtol=0)

    export(tmp_path / "2", second, model, tmp_path / "out")
    theirs, found = type(reference.load(model)).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(found.values())
    assert theirs.config.architectures == [type(theirs).__name__]
    torch.testing.assert_close(torch.cat([reference.score(theirs, row)[0] for row in ROWS]), after, atol=1e-4, rtol=0)
    ours, original = (load_file(f"{folder}/model.safetensors") for folder in (tmp_path / "out", model.source))
    assert all(torch.equal(ours[key], it) for key, it in original.items() if "visual" in key or "e_score" in key)


@pytest.mark.parametrize("which", [*NEW_KINDS, "qwen3_next"])
def test_lora_merges_and_loads_in_peft(saved, which, tmp_path):
    model = saved(which)
    role = trainer(model, lora=Lora(rank=3, alpha=6), tp=2)
    after, _ = run_ranks(2, jobs.resume_step_and_save, role, model, ROWS, None, tmp_path / "1")
    assert (after - expected(model).before).abs().max() > 0.02
    export(tmp_path / "1", role, model, tmp_path / "merged")
    export_adapter(tmp_path / "1", role, model, tmp_path / "adapter")
    base = reference.load(model)
    for theirs in (
        type(base).from_pretrained(tmp_path / "merged"),
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
    ):
        scores = torch.cat([reference.score(theirs, row)[0] for row in ROWS])
        torch.testing.assert_close(scores, after, atol=2e-4, rtol=0)
    if model.architecture.wrapped:
        with pytest.raises(ValueError, match="not found in the base model"):
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model.source), tmp_path / "adapter")


@pytest.mark.parametrize("which", ["deepseek_v3", "qwen3_next"])
def test_muon_is_the_same_under_another_layout(saved, which):
    model, muon = saved(which), replace(jobs.OPTIMIZER, kind="muon", lr=0.01)
    roles = [trainer(model, **layout) for layout in ({}, {"dp": 2, "tp": 2, "ep": 2, "distributed_optimizer": True})]
    roles = [replace(role, training=replace(role.training, optimizer=muon)) for role in roles]
    alone, spread = (run_ranks(role.parallel.world, jobs.train, role, model, ROWS)[0] for role in roles)
    reference.assert_same(spread, alone, 2e-3)


@pytest.mark.parametrize("which", ["deepseek_v3", "qwen3_next", "qwen3_5"])
def test_a_critic_exports_as_a_classifier(saved, which, tmp_path):
    model = saved(which)
    role = trainer(model, "critic")
    (after,) = run_ranks(1, jobs.resume_step_and_save, role, model, ROWS, None, tmp_path / "1")
    export(tmp_path / "1", role, model, tmp_path / "out")
    theirs = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(torch.cat([reference.score(theirs, row)[0] for row in ROWS]), after, atol=1e-4, rtol=0)
