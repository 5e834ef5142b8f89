"""Whole RL pipelines on a tiny model."""

import pytest

from distrl.runtime.errors import RunError
from tests.support.runs import SPECS, assert_same_results, lines_of, results
from tests.support.tiny_task import GRPO, ROLES, judged_by

pytestmark = pytest.mark.slow

PPO = """
model classifier { source = "classifier" }
role critic: critic { model = tiny, pool = main, optimizer { lr = 1e-3 } }
role grader: reward { model = classifier, pool = main }
pipeline {
  samples = rollout.generate(questions, n = 2)
  reward = judge.score(samples) + grader.score(samples)
  advantages = gae(reward, critic.values(samples), lam = 0.9)
  critic.train(samples, loss = value_loss(advantages), epochs = 2)
  when step > 1 { actor.train(samples, loss = ppo_clip(advantages) - 0.01 * entropy()) }
  rollout.sync(actor)
}
"""
PIPELINES = {"grpo": GRPO, "ppo": PPO, "lagged": GRPO.replace("sync(actor)", "sync(actor, lag = 1)")}


@pytest.fixture(scope="package")
def on_one_device(run, task, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in PIPELINES}
    for name, folder in folders.items():
        run(task, text=ROLES + PIPELINES[name], out=folder)
    return folders


def test_every_step_logs_what_the_language_promises(on_one_device):
    lines = lines_of(on_one_device["grpo"])
    assert all(line["actor/mismatch"] < 1e-5 < line["actor/approx_kl"] for line in lines)
    assert [line["step"] for line in lines] == [1, 2, 3]
    promised = {"seconds", "reward/mean", "actor/loss", "actor/grad_norm", "actor/kl", "actor/clip_fraction"}
    promised |= {"rollout/entropy", "rollout/response_length", "seconds/rollout.generate", "seconds/actor.train"}
    assert all(line.keys() >= promised and line["actor/grad_norm"] > 0 for line in lines)
    rewards = [row["reward"] for row in lines_of(on_one_device["grpo"], "samples.jsonl") if row["step"] == 2]
    assert len(rewards) == 9
    assert lines[1]["reward/mean"] == pytest.approx(sum(rewards) / 9)
    assert ["actor/loss" in line for line in lines_of(on_one_device["ppo"])] == [False, True, True]


def layout(pipeline, devices, *overrides, long=False):
    marks = [pytest.mark.devices(devices), *[pytest.mark.long] * long]
    return pytest.param(pipeline, overrides, marks=marks, id=f"{pipeline} {overrides}")


FOUR = "main.devices_per_node=4"
APART = ("main.devices_per_node=4", "actor.pool=main[0:2]", "anchor.pool=main[0:2]", "rollout.pool=main[2:4]")


@pytest.mark.parametrize(
    ("pipeline", "overrides"),
    [
        layout("grpo", 4, FOUR, "actor.parallel.tp=2", "rollout.parallel.tp=2", "anchor.parallel.pp=4"),
        layout("grpo", 4, FOUR, "actor.parallel.pp=2", "actor.parallel.cp=2", "rollout.parallel.tp=4", long=True),
        layout("ppo", 4, FOUR, "critic.parallel.pp=2", "critic.parallel.tp=2", "grader.parallel.cp=2"),
        layout("ppo", 4, FOUR, "critic.parallel.cp=2", "grader.parallel.tp=2", "grader.parallel.pp=2", long=True),
        layout("grpo", 5, *APART, "actor.parallel.pp=2", "rollout.parallel.tp=2", long=True),
    ],
)
def test_a_layout_changes_neither_tokens_nor_metrics(run, task, on_one_device, tmp_path, pipeline, overrides):
    lines = run(task, *overrides, text=ROLES + PIPELINES[pipeline], out=tmp_path)
    expected = on_one_device[pipeline]
    texts = [[row["completion"] for row in lines_of(folder, "samples.jsonl")] for folder in (tmp_path, expected)]
    assert texts[0] == texts[1]
    assert_same_results(lines, lines_of(expected))


@pytest.mark.devices(5)
@pytest.mark.long
def test_a_lagged_run_resumes_under_another_layout(run, task, on_one_device, tmp_path):
    text = ROLES + PIPELINES["lagged"]
    run(task, *APART, "tiny_grpo.steps=2", "rollout.parallel.tp=2", text=text, out=tmp_path)
    lines = run(task, *APART, "actor.parallel.tp=2", text=text, out=tmp_path)
    assert_same_results(lines, lines_of(on_one_device["lagged"]))
    assert results(lines)[1] != results(lines_of(on_one_device["grpo"]))[1]


# Training does not depend on the samples here, so greedy sampling shows whose weights the generator has.
PROBED = """
data noise: random {{ batch = 2, max_tokens = 8 }}
pipeline {{
  report(first = judge.score(rollout.generate(questions, temperature = 0)))
  actor.train(noise, loss = cross_entropy())
  {between}
  rollout.sync(actor, lag = {lag})
  report(last = judge.score(rollout.generate(questions, temperature = 0)))
}}
"""
PROBE_SETTINGS = ("questions.batch=all", "questions.shuffle=false", "tiny_grpo.steps=5")


@pytest.mark.parametrize(("lag", "between"), [(1, ""), (2, ""), (1, "rollout.generate(questions)")])
def test_a_lagged_sync_delivers_the_weights_of_an_earlier_step(run, task, tmp_path, lag, between):
    prompt = run(task, *PROBE_SETTINGS, text=ROLES + PROBED.format(lag=0, between=""))
    after_step = [prompt[0]["first/entropy"], *(line["last/entropy"] for line in prompt)]
    assert len(set(after_step)) == 6

    text = ROLES + PROBED.format(lag=lag, between=between)
    run(task, *PROBE_SETTINGS[:2], "tiny_grpo.steps=3", text=text, out=tmp_path)
    lines = run(task, *PROBE_SETTINGS, text=text, out=tmp_path)
    steps = range(1, 6)
    assert [line["first/entropy"] for line in lines] == pytest.approx([after_step[max(0, t - 1 - lag)] for t in steps])
    assert [line["last/entropy"] for line in lines] == pytest.approx([after_step[max(0, t - lag)] for t in steps])


FILTERED = """
pipeline {
  samples = rollout.generate(questions, n = 4)
  kept = informative(samples, judge.score(samples), refill = 5)
  reward = rewards_of(kept)
  actor.train(kept, loss = ppo_clip(grpo(reward)), updates = 2)
  rollout.sync(actor)
}
"""


def test_a_filter_draws_batches_until_it_has_enough(run, task):
    lines = run(task, judged_by(task, "varies_for_odd"), text=ROLES + FILTERED)
    assert [line["kept/rows"] for line in lines] == [12, 12, 12]
    assert all(line["reward/mean"] > 100 and line["actor/grad_norm"] > 0 for line in lines)
    assert sum(line["kept/refills"] for line in lines) >= 2


def test_a_filter_that_keeps_nothing_trains_nothing(run, task):
    (line,) = run(task, judged_by(task, "constant"), "tiny_grpo.steps=1", text=ROLES + FILTERED)
    assert (line["kept/rows"], line["kept/refills"], line["reward/mean"], line["actor/grad_norm"]) == (0, 5, None, None)


def test_trls_functions_see_how_far_the_run_is(run, task):
    lines = run(task, judged_by(task, "by_progress"))
    assert [line["reward/mean"] for line in lines] == pytest.approx([0, 1 / 3, 2 / 3])


def test_a_special_token_can_be_a_stop_text(run, task):
    settings = ("questions.batch=all", "tiny_grpo.steps=1", "rollout.max_new_tokens=40", "rollout.temperature=5")
    (free,), (stopped,) = (run(task, *settings, *more) for more in ([], ['rollout.stop=["<start>", "<end>"]']))
    assert stopped["rollout/response_length"] < free["rollout/response_length"]


def test_skipping_rows_without_advantage_leaves_the_gradient(run, task):
    """A term of weight zero needs every row, so it turns the skipping off."""
    pipeline = GRPO.replace("0.1 * kl(anchor.log_probs(samples))", "{}").replace("role anchor", "# ")
    pipeline = pipeline.replace(" + {}", "EXTRA")
    settings = (judged_by(task, "varies_for_odd"), "questions.batch=6", "rollout.top_p=0.7")
    skipping = run(task, *settings, text=ROLES + pipeline.replace("EXTRA", ""))
    whole = run(task, *settings, text=ROLES + pipeline.replace("EXTRA", " + 0 * cross_entropy()"))
    assert_same_results(skipping, whole)


@pytest.mark.parametrize("spec", sorted(it.stem for it in (SPECS / "algorithms").glob("*.dsl") if it.stem != "common"))
def test_each_example_trains(run, task, spec):
    path = SPECS / "algorithms" / f"{spec}.dsl"
    text, model = path.read_text(), task.parent / "model"
    data = next(name for name in ("questions", "worked", "answers") if f"data {name}" in text)
    overrides = [f"smol.source={model}", "local.device=cpu", f"{spec}.steps=5", f"{spec}.checkpoint.final=false"]
    overrides += [judged_by(task, "letters"), f"{data}.batch=4"]
    overrides += [f"{data}.max_tokens=48", "holdout.max_tokens=48", "holdout.batch=2"]
    overrides += {
        "distill": [f"mentor.source={task.parent / 'teacher'}"],
        "reward_model": [f"classifier.tokenizer={model}", "classifier.vocab=261"],
    }.get(spec, [])
    lines = run(path, *overrides)
    assert lines[-1]["actor/grad_norm"] > 0
    assert ("before" in lines[0], "after" in lines[0], "after" in lines[-1]) == (True, False, True)


@pytest.mark.devices(1.5)  # a failure ends the warm processes
def test_a_failing_reward_function_shows_its_traceback_and_the_row(run, task):
    with pytest.raises(RunError) as caught:
        run(task, judged_by(task, "picky"), "questions.batch=all", "tiny_grpo.restarts=3")
    message = str(caught.value)
    assert "questions.jsonl" in message
    assert "return 1 / 0" in message
    assert "ZeroDivisionError" in message
    assert "runtime" not in message
