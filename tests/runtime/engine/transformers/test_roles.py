"""Scalar heads, LoRA, 16 bits, checkpoints and sampling, each beside plain transformers or another layout."""

from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from distrl.compiler.plan.kernels import LOGIT_ROWS, Kernels
from distrl.compiler.plan.roles import Lora
from distrl.runtime.engine.transformers.batches import pad, padded_batches
from distrl.runtime.errors import InputError
from distrl.runtime.generation.transformers.own_cache import Caching
from distrl.runtime.sequences import Row
from distrl.runtime.weights.export import export, export_adapter
from tests.runtime.engine import reference
from tests.runtime.engine.jobs import make_rows
from tests.runtime.engine.reference import assert_same
from tests.runtime.engine.transformers import jobs, models
from tests.support.engines import make_role
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow

ROWS = make_rows()
LORA = Lora(rank=3, alpha=6.0)


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("kind", "sharded"), [("gemma2", True), ("gpt_neox", False), ("gemma3", True)])
def test_a_critic_trains_and_exports_as_a_sequence_classifier(tiny, tmp_path, kind, sharded):
    model = tiny(kind, True)
    role = jobs.trained_role(model, "critic", dp=2, sharded=sharded)
    record, *_ = run_ranks(2, jobs.whole_life, role, model, ROWS, tmp_path / "saved", False)[0]
    assert_same(record, models.train(models.load(model.source, scalar_head=True), ROWS), tolerance=3e-4)
    export(tmp_path / "saved", role, model, tmp_path / "out")
    assert_close(models.scores(models.load(tmp_path / "out", scalar_head=True), ROWS), record.after)


def test_a_critic_from_a_language_model_gets_a_head_of_its_own(tiny, tmp_path):
    model = tiny("olmo2")
    roles = [jobs.trained_role(model, "critic", dp=dp, sharded=True) for dp in (1, 2)]
    one, two = (
        run_ranks(it.parallel.dp, jobs.whole_life, it, model, ROWS, tmp_path / str(n), False)[0][0]
        for n, it in enumerate(roles)
    )
    assert one.before.std() > 0.01
    assert_same(two, one)
    export(tmp_path / "1", roles[1], model, tmp_path / "out")
    assert_close(models.scores(models.load(tmp_path / "out", scalar_head=True), ROWS), two.after)


def test_a_critic_without_a_classifier_exports_its_decoder_and_head(tiny, tmp_path):
    model = tiny("granite")
    role = jobs.trained_role(model, "critic")
    record, *_ = run_ranks(1, jobs.whole_life, role, model, ROWS, tmp_path / "saved", False)[0]
    export(tmp_path / "saved", role, model, tmp_path / "out")
    decoder, head = (
        transformers.AutoModel.from_pretrained(tmp_path / "out"),
        load_file(tmp_path / "out/model.safetensors"),
    )
    values = [(decoder(it.tokens[None])[0][0, :-1] @ head["score.weight"][0])[it.targets[1:]] for it in ROWS]
    assert_close(torch.cat(values).detach(), record.after)


def test_adapters_on_a_shared_matrix_are_not_merged(tmp_path):
    blocks = {"layers_block_type": ["hybrid"] * 2, "n_mamba_heads": 4, "mamba_d_state": 8, "chunk_size": 8}
    config = transformers.AutoConfig.for_model("zamba2", **models.PLAIN, **blocks, use_mamba_kernels=False)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    model = models.model_at(tmp_path / "model")
    role = jobs.trained_role(model, lora=LORA)
    run_ranks(1, jobs.resume_step_and_save, role, model, ROWS, None, tmp_path / "saved")
    with pytest.raises(InputError, match="cannot be merged; export with `--adapter`"):
        export(tmp_path / "saved", role, model, tmp_path / "out")


def test_a_reward_model_scores_as_its_classifier_does(tiny):
    model = tiny("gemma2", True)
    found = run_ranks(2, jobs.infer, make_role(model, "reward_model", dp=2), model, ROWS)[0]
    assert_close(found, models.scores(models.load(model.source, scalar_head=True), ROWS))


@pytest.mark.parametrize(("kind", "dp"), [("gemma3", 2), ("gpt2", 1), ("nemotron_h", 2)])
def test_lora_trains_as_peft_does_and_exports_both_ways(tiny, tmp_path, kind, dp):
    model = tiny(kind)
    role = jobs.trained_role(model, dp=dp, sharded=True, lora=LORA, recompute="full")
    record, completions, _ = run_ranks(dp, jobs.whole_life, role, model, ROWS, tmp_path / "saved")[0]
    export_adapter(tmp_path / "saved", role, model, tmp_path / "adapter")
    export(tmp_path / "saved", role, model, tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(models.load(model.source), tmp_path / "adapter", is_trainable=True).eval()
    for module in (adapted, models.load(tmp_path / "merged")):
        assert_close(models.scores(module, ROWS), record.after)
    for each in completions:
        assert each.tokens == models.greedy(adapted, jobs.PROMPTS[each.request], jobs.NEW_TOKENS, jobs.ENDS)[0]
    # From the first values of one rank, peft must arrive where these ranks did.
    first = {
        it.name: values for it, values in run_ranks(1, jobs.weights, jobs.trained_role(model, lora=LORA), model)[0]
    }
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(first.pop(name.removeprefix("base_model.model.").replace(".default", "")))
    assert not first
    assert_same(record, models.train(adapted, ROWS, entropy=True), tolerance=3e-4)


@pytest.mark.parametrize(("kind", "sharded"), [("olmo2", False), ("olmo2", True), ("nemotron_h", True)])
def test_bf16_follows_fp32_and_keeps_fp32_masters(tiny, tmp_path, kind, sharded):
    model = tiny(kind)
    role = jobs.trained_role(model, dp=2, sharded=sharded, dtype="bf16")
    record, completions, (packs, *_) = run_ranks(2, jobs.whole_life, role, model, ROWS, tmp_path / "saved")[0]
    expected = models.train(models.load(model.source), ROWS, entropy=True)
    assert packs == (kind == "olmo2")
    assert len(completions) == 2 * len(jobs.PROMPTS)
    assert record.norms == pytest.approx(expected.norms, rel=0.05)
    assert (record.after - expected.after).abs().mean() < 0.05 * (expected.after - expected.before).abs().mean()
    export(tmp_path / "saved", role, model, tmp_path / "out", dtype="fp32")
    masters = models.load(tmp_path / "out").get_input_embeddings().weight
    assert (masters != masters.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize("dtype", ["fp32", pytest.param("bf16", marks=pytest.mark.long)])
def test_a_checkpoint_resumes_under_any_dp(tiny, tmp_path, dtype):
    model = tiny("gpt_oss" if dtype == "fp32" else "olmo2")

    def resumed_steps(name, layouts):
        source = None
        for number, (dp, sharded) in enumerate(layouts):
            role, target = jobs.trained_role(model, dp=dp, sharded=sharded, dtype=dtype), tmp_path / f"{name}{number}"
            after, source = run_ranks(dp, jobs.resume_step_and_save, role, model, ROWS, source, target)[0], target
        return after

    module = models.load(model.source)
    expected = models.train(module, ROWS)
    for name, layouts in {"down": [(3, True), (1, False)], "up": [(1, False), (2, True)]}.items():
        found = resumed_steps(name, layouts)
        if dtype == "fp32":
            assert_close(found, expected.after, 2e-4)
        else:
            assert (found - expected.after).abs().mean() < 0.05 * (expected.after - expected.before).abs().mean()


@pytest.mark.parametrize(("kind", "sharded"), [("mixtral", True), ("gemma2", True), ("lfm2", False)])
def test_a_rank_without_rows_and_a_second_temperature(tiny, kind, sharded):
    model, module = tiny(kind), models.load(tiny(kind).source)
    norms = run_ranks(2, jobs.lopsided_norm, jobs.trained_role(model, dp=2, sharded=sharded), model, ROWS)
    sum(reference.score(module, row, heat)[0].sum() / 50 for row in ROWS for heat in (1.0, 2.0)).backward()
    assert norms == pytest.approx([torch.nn.utils.clip_grad_norm_(module.parameters(), 1e9).item()] * 2, rel=1e-4)


@pytest.mark.parametrize("kind", ["gemma3", "lfm2"])
def test_samples_depend_on_their_seeds_alone(tiny, kind):
    model = tiny(kind)
    role, module = jobs.trained_role(model), models.load(model.source)
    (expected,) = run_ranks(1, jobs.samples, role, model, 4096)
    assert len({tuple(each.tokens) for each in expected}) > 10
    for each in expected:
        prompt = jobs.PROMPTS[each.request]
        logits = module(torch.tensor([prompt + each.tokens])).logits[0, len(prompt) - 1 : -1] / 0.9
        assert_close(torch.tensor(each.log_probs), logits.log_softmax(1)[range(len(logits)), each.tokens].detach())
    ways = [(48, None, False), (4096, None, True)]
    ways += [(4096, Caching.EQUAL, False), (4096, Caching.NONE, False)] * (kind == "lfm2")
    for way in ways:
        (found,) = run_ranks(1, jobs.samples, role, model, *way)
        assert [each.tokens for each in found] == [each.tokens for each in expected]
        assert {version for each in found for version in each.versions} == {0, way[2]}


@pytest.mark.parametrize("own_head", [False, True])
def test_more_targets_than_one_slice_of_capped_logits(tiny, own_head):
    model, module = tiny("gemma2"), models.load(tiny("gemma2").source)
    tokens = torch.randint(101, (LOGIT_ROWS // 60 + 2, 61), generator=torch.Generator().manual_seed(0))
    role = jobs.trained_role(model, dp=2, sharded=True, micro_tokens=2 * LOGIT_ROWS)
    norms = run_ranks(2, jobs.lopsided_norm, role, model, [Row(it, torch.arange(61) > 0) for it in tokens], own_head)
    logits = module(tokens).logits[:, :-1]
    sum((logits / heat).log_softmax(2).gather(2, tokens[:, 1:, None]).sum() / 50 for heat in (1, 2)).backward()
    assert norms == pytest.approx([torch.nn.utils.clip_grad_norm_(module.parameters(), 1e9).item()] * 2, rel=1e-4)


def test_padded_batches_keep_to_their_budget_and_keep_pairs_together():
    rows = make_rows(groups=(2,) * 5)
    for keep_groups in (False, True):
        batches = padded_batches(rows, None, 80, keep_groups)
        assert sorted(number for batch in batches for number in batch) == list(range(10))
        assert all(pad([rows[it] for it in batch], torch.device("cpu"))[0].tokens.numel() <= 80 for batch in batches)
    assert all(number ^ 1 in batch for batch in batches for number in batch)
    assert [len(batch) for batch in padded_batches(rows, 2, None, keep_groups=True)] == [4, 4, 2]


@pytest.mark.parametrize(("kind", "packs"), [("granite", True), ("gemma2", False)])
def test_the_cuda_branches_on_the_simulated_gpu(tiny, kind, packs):
    model, kernels = tiny(kind), Kernels(varlen_attention=True, fused=True, sliced_logits=True)
    role = jobs.trained_role(model, kernels=kernels, park=("weights", "optimizer"))
    ((record, completions, packed),) = run_ranks(1, jobs.parked_life, role, model, ROWS, simulated=True)
    module = models.load(model.source)
    assert_same(record, models.train(module, ROWS, entropy=True))
    assert packed == packs
    for each in completions:
        assert each.tokens == models.greedy(module, jobs.PROMPTS[each.request], jobs.NEW_TOKENS, jobs.ENDS)[0]


def test_a_shorter_context_limits_the_rows(tiny):
    model = tiny("opt")
    model = replace(model, architecture=replace(model.architecture, context=8))
    (message,) = run_ranks(1, jobs.failure, make_role(model, "reference"), model, ROWS)
    assert "positions, but the model's `context` is 8" in message
