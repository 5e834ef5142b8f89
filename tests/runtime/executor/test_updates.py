"""A run makes the update that its spec asks for, or stops."""

import json

import pytest
import torch
import transformers

from distrl.runtime.errors import RunError
from distrl.runtime.executor.folder import RunFolder
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.stopping import StopRequest
from tests.runtime.executor.test_ppo import RECORDING
from tests.runtime.executor.test_reinforcement import APART
from tests.support.runs import SPECS, assert_same_results, lines_of, plan_of, results
from tests.support.tiny_task import GRPO, ROLES, judged_by

pytestmark = pytest.mark.slow

ON_POLICY = """
pipeline {{
  samples = rollout.generate(questions, n = 3)
  advantages = grpo(judge.score(samples))
  actor.train(samples, loss = {})
  rollout.sync(actor)
}}
"""
CUSTOM = f'custom_loss("{SPECS}/algorithms/custom.py:weighted_likelihood", advantages = advantages)'
ONE_STEP = ("tiny_grpo.steps=1", "tiny_grpo.checkpoint.final=false")


@pytest.fixture
def first_step(run, task):
    return lambda loss, *overrides: run(task, *ONE_STEP, *overrides, text=ROLES + ON_POLICY.format(loss))[0]


def test_the_mismatch_shows_rounding_and_cuts_even_where_no_row_has_an_advantage(first_step, task):
    exact, rounded, cut = (
        first_step("ppo_clip(advantages)", judged_by(task, "constant"), setting)["actor/mismatch"]
        for setting in ("tiny.dtype=fp32", "tiny.dtype=bf16", "rollout.top_p=0.5")
    )
    assert exact < 1e-5
    assert 1e-4 < rounded < 0.1
    assert 0.5 < cut < -torch.tensor(0.5).log()  # the kept tokens hold a little over half of the probability


def test_a_custom_loss_is_corrected_as_a_built_in_one_is(first_step):
    losses = ("ppo_clip(advantages)", CUSTOM, f"{CUSTOM}, cap = off")
    built_in, custom, plain = (first_step(loss, "rollout.top_p=0.5")["actor/grad_norm"] for loss in losses)
    assert custom == pytest.approx(built_in, rel=1e-4)
    assert custom == pytest.approx(0.5 * plain, rel=0.1)


@pytest.mark.parametrize(
    ("policy_term", "layout"),
    [
        (0, ()),
        (1, ()),
        pytest.param(
            1, ("main.devices_per_node=4", "actor.parallel.tp=2", "actor.parallel.cp=2"), marks=pytest.mark.devices(4)
        ),
    ],
)
def test_cross_entropy_on_samples_is_at_temperature_one(first_step, task, tmp_path, policy_term, layout):
    (tmp_path / "recording.py").write_text(RECORDING)
    overrides = (f"judge.function={tmp_path / 'recording.py'}:score", "rollout.temperature=0.6", *layout)
    line = first_step("ppo_clip(advantages) + " * policy_term + "cross_entropy()", *overrides)
    prompts, replies, rewards = json.loads((tmp_path / "samples.jsonl").read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(task.parent / "model")
    prompts = transformers.AutoTokenizer.from_pretrained(task.parent / "model")(prompts)["input_ids"]
    groups = torch.tensor(rewards).view(-1, 3)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    for prompt, reply, advantage in zip(prompts, replies, advantages.flatten(), strict=True):
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        plain, tempered = (
            torch.nn.functional.cross_entropy(logits / it, torch.tensor(reply), reduction="sum") for it in (1, 0.6)
        )
        ((plain + policy_term * advantage * tempered) / sum(map(len, replies))).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    assert line["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert line["actor/mismatch"] < 1e-5


def test_validations_change_neither_samples_nor_metrics(run, task, tmp_path):
    validated = GRPO.replace(
        "pipeline {", "pipeline {\nwhen step == 1 { report(before = judge.score(rollout.generate(questions))) }"
    ).replace("sync(actor)", "sync(actor)\nevery 2 { report(after = judge.score(rollout.generate(questions))) }")
    alone, lines = run(task, text=ROLES + GRPO), run(task, text=ROLES + validated, out=tmp_path)
    for plain, line in zip(alone, lines, strict=True):
        assert line.keys() >= plain.keys()
        assert results([{key: line[key] for key in plain}]) == results([plain])
    added = {key for key in results(lines)[0] if key not in alone[0]}
    assert added == {"before", "before/response_length", "before/longest", "before/truncated", "before/entropy"}
    assert {row["role"] for row in lines_of(tmp_path, "samples.jsonl")} == {"judge", "before", "after"}


def test_a_late_role_warms_up_from_its_own_first_step(run, task):
    update = "actor.train(samples, loss = ppo_clip(advantages))"
    text = ROLES + ON_POLICY.format("ppo_clip(advantages)").replace(update, f"when step > 2 {{ {update} }}")
    lines = run(task, "tiny_grpo.steps=6", "actor.optimizer.warmup=3", text=text)
    assert [line["actor/lr"] for line in lines[2:]] == pytest.approx([1e-3 / 3, 2e-3 / 3, 1e-3, 1e-3])


WAITING = """
import pathlib, time

SCORED = pathlib.Path(__file__).with_name("scored")

def score(completions, trainer_state, **_):
    if trainer_state.global_step:
        SCORED.touch()
    return [float(len(text)) for text in completions]

def loss(log_probs, advantages):
    deadline = time.monotonic() + 60
    while not SCORED.exists():
        assert time.monotonic() < deadline, "the next step was not sampled during this update"
        time.sleep(0.01)
    return -advantages * log_probs
"""


@pytest.mark.devices(5)
@pytest.mark.long
def test_under_a_lag_the_next_step_is_sampled_during_an_update(session, task, tmp_path):
    (file := tmp_path / "waiting.py").write_text(WAITING)
    pipeline = ON_POLICY.format(f'custom_loss("{file}:loss", advantages = advantages)')
    overrides = [f"judge.function={file}:score", "tiny_grpo.steps=2", *(it for it in APART if "anchor" not in it)]
    plan = plan_of(task, *overrides, text=ROLES + pipeline.replace("sync(actor)", "sync(actor, lag = 1)"))
    with RunFolder(tmp_path / "run") as folder:
        session.run_in(plan, folder, Observer(), StopRequest(Observer()), time_limit=300, trace=True)
    events = [it for it in json.loads((tmp_path / "run/trace.json").read_text()) if it["ph"] == "X"]

    def end(call, step):
        return max(it["ts"] + it["dur"] for it in events if (it["name"], it["args"]["step"]) == (call, step))

    assert end("rollout.generate", 2) < end("actor.train", 1)
    first, second = lines_of(tmp_path / "run")
    assert first["actor/mismatch"] < 1e-5 < 1e-2 < second["actor/mismatch"]


DPO = """
data choices: pairs {{ path = "{}", batch = all, max_tokens = 32 }}
role anchor: reference {{ model = tiny, pool = main }}
pipeline {{ actor.train(choices, loss = dpo(anchor.log_probs(choices)), updates = {}) }}
"""


@pytest.fixture(scope="package")
def dpo_spec(tmp_path_factory):
    file = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    rows = [{"prompt": f"{it}:", "chosen": "yes" * (1 + it), "rejected": "no" * (3 - it)} for it in range(3)]
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    roles = "".join(line for line in ROLES.splitlines(True) if not line.startswith(("data", "role rol", "role j")))
    return lambda updates: roles + DPO.format(file, updates)


def test_more_updates_than_pairs_make_one_for_each_pair(run, task, dpo_spec):
    assert results(run(task, *ONE_STEP, text=dpo_spec(5))) == results(run(task, *ONE_STEP, text=dpo_spec(3)))


@pytest.fixture(scope="package")
def alone(run, task, dpo_spec):
    """Results on one device."""
    skipping = ROLES + ON_POLICY.format("ppo_clip(advantages), updates = 2")
    specs = {
        "dpo": (dpo_spec(1), ()),
        "skipped rows": (skipping, (judged_by(task, "varies_for_odd"), "rollout.top_p=0.7")),
    }
    return {name: (text, settings, run(task, *settings, text=text)) for name, (text, settings) in specs.items()}


def test_dpo_learns_its_pairs(alone):
    lines = alone["dpo"][2]
    assert (lines[0]["actor/loss"], lines[-1]["actor/accuracy"]) == pytest.approx((0.6931, 1), abs=1e-4)


@pytest.mark.devices(4)
@pytest.mark.parametrize("name", ["dpo", "skipped rows"])
def test_two_replicas_log_what_one_does(run, task, alone, name):
    text, settings, expected = alone[name]
    lines = run(task, *settings, "main.devices_per_node=4", "actor.parallel.pp=2", text=text)
    assert_same_results(lines[1:], expected[1:])  # DPO's first margins are zero, so rounding decides their signs


BROKEN = """
def nan(log_probs):
    return log_probs * float("nan")

def steep(log_probs):
    return (log_probs - log_probs.detach()).sqrt()
"""


@pytest.mark.devices(1.5)  # a failure ends the warm processes
@pytest.mark.parametrize(
    ("loss", "setting", "message", "steps"),
    [
        ('custom_loss("{}:nan")', "lr=1e-3", "not finite in 3 updates in a row", 2),
        pytest.param('custom_loss("{}:steep")', "lr=1e-3", "even at a loss scale of 1", 12, marks=pytest.mark.long),
        pytest.param("cross_entropy()", "lr=1e6", "left weights that are not finite", 0, marks=pytest.mark.long),
    ],
)
def test_an_fp16_run_that_stays_non_finite_stops(run, tmp_path, loss, setting, message, steps):
    (tmp_path / "broken.py").write_text(BROKEN)
    spec, out = SPECS / "tiny_sft.dsl", tmp_path / "run"
    text = spec.read_text().replace("cross_entropy()", loss.format(tmp_path / "broken.py"))
    overrides = ("tiny.dtype=fp16", "main.devices_per_node=1", "tiny_sft.steps=50", f"student.optimizer.{setting}")
    with pytest.raises(RunError, match=message):
        run(spec, *overrides, text=text, out=out)
    assert not list(out.glob("checkpoints/step-*"))
    assert (len(lines_of(out)) if (out / "metrics.jsonl").exists() else 0) == steps
