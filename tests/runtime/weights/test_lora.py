"""A small update survives sync, sampling and export. Changes in log-probs are compared, and relatively."""

from dataclasses import replace

import pytest
import torch

from distrl.compiler.plan.roles import Lora
from distrl.runtime.engine.megatron.checkpoint import save_checkpoint
from distrl.runtime.errors import InputError
from distrl.runtime.generation.protocol import Request, generate
from distrl.runtime.sequences import Row
from distrl.runtime.weights.export import export, export_adapter
from tests.runtime.generation.jobs import native
from tests.runtime.weights.support import (
    assert_close,
    assert_differ,
    build,
    generator_role,
    load_snapshot,
    pretrained,
    restore,
    run,
    save_weights,
    sync_colocated,
    their_scores,
    train,
    train_and_save,
    trainer_role,
)
from tests.runtime.weights.test_sync import rescore, sample
from tests.support import ranks
from tests.support.engines import FAMILIES, make_role, tiny_model

pytestmark = pytest.mark.slow

LORA = Lora(rank=4, alpha=6)
PROMPTS = torch.randint(101, (1024, 4), generator=torch.Generator().manual_seed(2))


def draw(generator):
    """One token for each prompt, and its log-prob."""
    requests = [Request(id=n, prompt=prompt, seeds=[n], max_new_tokens=1) for n, prompt in enumerate(PROMPTS.tolist())]
    drawn = generate(native(generator), requests)
    return torch.tensor([each.tokens[0] for each in drawn]), torch.tensor([each.log_probs[0] for each in drawn])


def reinforce(role, sampler, model, folder):
    """Makes the odd tokens among the generator's own samples a little likelier."""
    trainer, generator = build(role, model), build(sampler, model)
    tokens, sampled = draw(generator)
    rows = [Row(row, torch.arange(5) == 4) for row in torch.cat([PROMPTS, tokens[:, None]], 1)]
    scored, advantages = trainer.infer(rows), (tokens % 2 - 0.5).to(trainer.device)
    for _ in range(3):
        trainer.accumulate(rows, lambda outputs: -outputs.scores @ advantages[list(outputs.rows)])
        trainer.apply(trainer.gradient_norm(), role.training.optimizer.lr)
    sync_colocated(trainer, generator)
    save_checkpoint(trainer, folder, seed=0)
    again, resampled = draw(generator)
    rescored = trainer.infer(rows)
    return scored and (tokens, again == tokens, resampled - sampled, torch.cat(rescored) - torch.cat(scored))


@torch.no_grad()
def log_probs(theirs, tokens):
    return theirs(PROMPTS).logits[:, -1].float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def share_of(change, expected):
    """How much of the expected change is there. Rounding's noise is unrelated to it, and averages out."""
    return float(change @ expected / (expected @ expected))


@pytest.mark.parametrize(
    ("policy", "generator"),
    [
        ({"dtype": "bf16"}, {"dtype": "bf16"}),
        ({"dtype": "bf16", "tp": 2}, {"dtype": "bf16", "tp": 2}),
        ({"dtype": "fp32"}, {"dtype": "bf16"}),
        ({"dtype": "bf16"}, {"dtype": "fp32"}),
    ],
    ids=str,
)
def test_a_small_update_reaches_the_generator_and_the_exports(tmp_path, policy, generator):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    load = AutoModelForCausalLM.from_pretrained
    model, _ = pretrained(tmp_path / "source", "qwen2")
    role = trainer_role(model, lora=LORA, lr=3e-4, micro_batch=1024, **policy)
    sampler, saved = generator_role(model, role, **generator), tmp_path / "saved"
    tokens, same, sampled, trained = run(role, reinforce, sampler, model, saved)[0]
    export(saved, role, model, tmp_path / "merged")
    export_adapter(saved, role, model, tmp_path / "adapter")

    base = load(model.source, dtype=torch.bfloat16 if role.dtype == "bf16" else torch.float32).float()
    before = log_probs(base, tokens)
    expected = log_probs(PeftModel.from_pretrained(base, tmp_path / "adapter"), tokens) - before
    assert expected[tokens % 2 == 1].mean() > 0 > expected[tokens % 2 == 0].mean()
    assert same.float().mean() > 0.8
    assert share_of(trained, expected) == pytest.approx(1, abs=0.2)
    assert share_of(sampled[same], expected[same]) == pytest.approx(1, abs=0.2)
    assert share_of(log_probs(load(tmp_path / "merged"), tokens) - before, expected) == pytest.approx(1, abs=0.01)
    with pytest.raises(InputError, match=r"merged in bfloat16, .* rounding moves them \d+% as far as training did"):
        export(saved, role, model, tmp_path / "rounded", dtype="bf16")
    assert not (tmp_path / "rounded").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_the_adapter_with_the_trainers_log_probs(tmp_path, family):
    from peft import AutoPeftModelForCausalLM, get_peft_model_state_dict
    from safetensors.torch import load_file

    model, _ = pretrained(tmp_path / "source", family)
    role = trainer_role(model, lora=Lora(rank=2, alpha=2.5), tp=2)
    before, after = run(role, train_and_save, model, tmp_path / "saved")[0]
    export_adapter(tmp_path / "saved", role, model, tmp_path / "out")
    theirs = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert get_peft_model_state_dict(theirs).keys() == load_file(tmp_path / "out/adapter_model.safetensors").keys()
    assert_differ(before, after)
    assert_close(their_scores(theirs), after)


def test_an_adapter_needs_lora_and_a_source(tmp_path):
    model = tiny_model()
    with pytest.raises(InputError, match="trained without `lora`"):
        export_adapter(tmp_path, trainer_role(model), model, tmp_path / "out")
    with pytest.raises(InputError, match="has no `source`"):
        export_adapter(tmp_path, trainer_role(model, lora=LORA), model, tmp_path / "out")


def shared(role, model):
    from distrl.runtime.engine.megatron.engine import Engine

    trainer = build(role, model)
    generator = Engine(generator_role(model, role, tp=2), model, 0, ranks.device(), trainer)
    _, before = sample(generator)
    train(trainer, 2)
    tokens, after = sample(generator)
    return before, after, rescore(trainer, tokens)


def test_a_generator_can_use_its_policys_own_adapters():
    model = tiny_model(layers=2)
    before, after, expected = run(trainer_role(model, lora=LORA, tp=2), shared, model)[0]
    assert_differ(before, after)
    assert_close(after, expected)


def first_samples(role, sampler, model):
    trainer, generator = build(role, model), build(sampler, model)
    before = sample(generator)
    sync_colocated(trainer, generator)
    return before, sample(generator)


def test_a_generator_of_another_dtype_starts_from_its_policys_values(tmp_path):
    model, _ = pretrained(tmp_path, "llama")
    role = trainer_role(model, dtype="bf16")
    assert_close(*run(role, first_samples, generator_role(model, role), model)[0], 0)


def save_lagging(role, model, folder):
    trainer, generator = build(role, model), build(generator_role(model, role, tp=2), model)
    train(trainer, 1)
    sync_colocated(trainer, generator)
    train(trainer, 1)
    held = sync_colocated(trainer, generator, hold=True)
    save_weights(generator, folder / "live")
    save_weights(generator, folder / "held", held)
    _, live = sample(generator)
    restore(generator, held)
    return live, sample(generator)[1]


def load_lagging(role, model, live, held):
    generator = build(role, model)
    restore(generator, load_snapshot(generator, live))
    waiting = load_snapshot(generator, held)
    _, first = sample(generator)
    restore(generator, waiting)
    return first, sample(generator)[1]


def test_a_lagging_generator_stores_its_adapters_alone(tmp_path):
    from torch.distributed.checkpoint import FileSystemReader

    model = tiny_model(layers=2)
    role = trainer_role(model, lora=LORA, pp=2)
    saved = run(role, save_lagging, model, tmp_path)[0]
    assert_differ(*saved)
    assert_close(run(generator_role(model, role), load_lagging, model, tmp_path / "live", tmp_path / "held")[0], saved)
    assert all(".lora_" in name for name in FileSystemReader(tmp_path / "held").read_metadata().state_dict_metadata)


def save_whole(role, model, folder):
    save_weights(generator := build(role, model), folder)
    return sample(generator)[1]


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mixtral"])
def test_a_generators_checkpoint_with_merged_weights_loads(tmp_path, family):
    """A generator without adapters stores a merged model just as distrl 0.1 did."""
    model, _ = pretrained(tmp_path / "source", family)
    role = trainer_role(model, lora=LORA)
    run(role, train_and_save, model, tmp_path / "saved")
    export(tmp_path / "saved", role, model, tmp_path / "merged")
    merged, old = replace(model, source=str(tmp_path / "merged")), tmp_path / "old"
    expected = run(make_role(merged, "generator"), save_whole, merged, old)[0]
    assert_close(run(generator_role(model, role, tp=2), load_lagging, model, old, old)[0], (expected, expected))
