"""Whole runs beside transformers and TRL, on the same samples."""

import json

import pytest
import torch
import transformers

from distrl.runtime.weights.export import export
from tests.support.runs import lines_of, plan_of
from tests.support.tiny_task import ROLES

pytestmark = pytest.mark.slow

RECORDING = """
import json, pathlib

def score(prompts, completions, completion_ids, **_):
    pathlib.Path(__file__).with_name("samples.json").write_text(json.dumps([prompts, completion_ids]))
    return [float(sum(ids)) for ids in completion_ids]
"""
ONE_UPDATE = """
pipeline {
  samples = rollout.generate(questions, n = 4)
  actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
  rollout.sync(actor)
}
"""


@pytest.mark.long
def test_a_grpo_update_is_that_of_trl(run, task, tmp_path):
    import datasets
    import trl

    (tmp_path / "recording.py").write_text(RECORDING)
    overrides = (f"judge.function={tmp_path / 'recording.py'}:score", "tiny_grpo.steps=1", "actor.optimizer.eps=1e-3")
    (line,) = run(task, *overrides, text=ROLES + ONE_UPDATE, out=tmp_path / "run")
    plan = plan_of(task, *overrides, text=ROLES + ONE_UPDATE)
    export(tmp_path / "run/checkpoints/step-000001/actor", plan.roles["actor"], plan.models["tiny"], tmp_path / "ours")

    prompts, completions = json.loads((tmp_path / "samples.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.parent / "model", pad_token="</s>")
    sampled = {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": completions, "logprobs": None}
    config = trl.GRPOConfig(
        output_dir=str(tmp_path / "trl"),
        max_steps=1,
        per_device_train_batch_size=len(prompts),
        num_generations=4,
        temperature=0.9,
        learning_rate=1e-3,
        adam_epsilon=1e-3,  # with a tiny one, a first update is the gradient's sign alone
        lr_scheduler_type="constant",
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.GRPOTrainer(
        str(task.parent / "model"),
        lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        config,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts[::4]}),
        processing_class=tokenizer,
        rollout_func=lambda *_: sampled,
    )
    trainer.train()

    logged = trainer.state.log_history[0]
    assert line["actor/grad_norm"] == pytest.approx(logged["grad_norm"], rel=1e-4)
    assert line["actor/loss"] == pytest.approx(logged["loss"], abs=1e-4)
    load = transformers.AutoModelForCausalLM.from_pretrained
    before, ours = load(task.parent / "model").state_dict(), load(tmp_path / "ours").state_dict()
    for name, theirs in trainer.model.state_dict().items():
        assert (theirs - before[name]).abs().max() > 1e-4
        torch.testing.assert_close(ours[name], theirs, atol=1e-6, rtol=0)


GRADED = """
model classifier { source = "classifier" }
role grader: reward { model = classifier, pool = main }
pipeline {
  samples = rollout.generate(questions, n = 2)
  actor.train(samples, loss = ppo_clip(grpo(judge.score(samples) + grader.score(samples))))
  rollout.sync(actor)
}
"""


def test_a_reward_model_scores_as_transformers_does(run, task, tmp_path):
    run(task, "tiny_grpo.steps=1", text=ROLES + GRADED, out=tmp_path)
    rows = [row for row in lines_of(tmp_path, "samples.jsonl") if row["role"] == "grader"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.parent / "classifier")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(task.parent / "classifier").eval()
    texts = [tokenizer(row["prompt"] + row["completion"], return_tensors="pt") for row in rows]
    assert len(rows) == 6
    assert [row["reward"] for row in rows] == pytest.approx([model(**it).logits.item() for it in texts], abs=1e-4)
