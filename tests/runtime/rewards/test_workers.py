"""Rewards as a run meets them: from a spec and its files, through their workers."""

import dataclasses
import json
import shutil
from contextlib import closing

import pytest
import torch

from distrl.cli.import_verl import FUNCTIONS
from distrl.compiler.driver import compile_spec
from distrl.runtime.batch import Ragged
from distrl.runtime.batch.sources import LocalRows
from distrl.runtime.errors import InputError, RewardError
from distrl.runtime.rewards.data_check import quick_problem
from distrl.runtime.rewards.fallbacks import FallbackLog
from distrl.runtime.rewards.trainer_state import Position, TrainerState
from distrl.runtime.roles import summaries
from distrl.runtime.roles.data import DataWorker
from distrl.runtime.roles.reward import RewardWorker
from distrl.runtime.roles.sample_log import shown_samples
from tests.runtime.data.models import model_with_tokenizer, system, user
from tests.runtime.data.templates import BARE, FORGETFUL
from tests.runtime.engine.reference import save_model
from tests.support.runs import plan_of
from tests.support.tiny_task import SIZES

SPEC = """
experiment e { steps = 5 }
model tiny { source = "MODEL" }
pool main { device = cpu }
data train: prompts { path = "train.jsonl", batch = 2, max_tokens = 32, shuffle = false }
data holdout: prompts { path = "holdout.jsonl", batch = all, max_tokens = 32, shuffle = false }
role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-3 } }
role rollout: generator { model = tiny, pool = main, max_new_tokens = 6 }
role judge: reward { JUDGE }
pipeline {
  samples = rollout.generate(train, n = 2)
  actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
  rollout.sync(actor)
  every 2 { report(accuracy = judge.score(rollout.generate(holdout))) }
}
"""
REWARDS = """
def by_length(completion_ids, **kwargs):
    return [len(ids) for ids in completion_ids]

def sums_only(completions, solution, log_metric, log_extra, **kwargs):
    for gold in filter(None, solution):
        log_metric("digits", len(gold))
    log_extra("gold", solution)
    return [None if gold is None else float("nan") if gold == "?" else float(gold) for gold in solution]

def progress(trainer_state, log_metric, **kwargs):
    state = trainer_state
    log_metric("passes", state.num_train_epochs)
    earlier = sum(entry["passes"] for entry in state.log_history)
    return [state.epoch + 10 * earlier, state.num_input_tokens_seen]

def compute_score(data_source, solution_str, ground_truth, extra_info):
    return {"score": ground_truth is None, "turns": extra_info["num_turns"], **extra_info["rollout_reward_scores"]}

def judged(completion):
    if completion == "busy":
        raise ConnectionError("the judge answered 429")
    raise ConnectionError(f"the judge answered 401 for {completion}")

def quoting(completions, log_extra, **kwargs):
    log_extra("reply", [{"status": 401, "errors": [f"bad key {text}"]} for text in completions])
    return [0] * len(completions)

class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, completion, weight: float):
        return self.scale * weight
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, "llama", **SIZES)
    model_with_tokenizer(folder, None)
    return folder


@pytest.fixture
def spec(model, tmp_path):
    def write(judge, train, holdout=None):
        for name, rows in (("train", train), ("holdout", holdout or train)):
            (tmp_path / f"{name}.jsonl").write_text("".join(f"{json.dumps({'prompt': 'q'} | row)}\n" for row in rows))
        (tmp_path / "rewards.py").write_text(REWARDS)
        shutil.copy(FUNCTIONS, tmp_path)
        (tmp_path / "spec.dsl").write_text(SPEC.replace("MODEL", str(model)).replace("JUDGE", judge))
        return tmp_path / "spec.dsl"

    return write


class Workers:
    """The data's worker and the reward's, started as the driver does it."""

    def __init__(self, plan):
        self.plan, self.data, self.judge = plan, DataWorker(plan, None), RewardWorker(plan, "judge")
        try:
            for name in plan.data:
                self.judge.prepare(name, self.data.check_for("judge", name, self.judge.needs()))
        except RewardError:
            self.close()
            raise

    def close(self):
        self.judge.close()


def workers_of(spec):
    return closing(Workers(plan_of(spec)))


def score(workers, step=1, data="train", completions=("a", "b")):
    """Each sample has three tokens, of which two were sampled."""
    samples = workers.data.draw(data, range(2 * step - 2, 2 * step)).with_columns(
        {
            "completion": list(completions),
            "sample": torch.arange(2),
            "trained": torch.tensor([2, 2]),
            "finished": torch.tensor([True, True]),
            "tokens": Ragged.from_rows([torch.tensor([7, 8, 9])] * 2, torch.int64),
            "targets": Ragged.from_rows([torch.tensor([False, True, True])] * 2, torch.bool),
        }
    )
    call = [call for call in workers.plan.calls if call.op == "score"][data == "holdout"]
    position = Position(step, 5, workers.data.describe()["train"].rows / 2)
    return LocalRows(samples), LocalRows(workers.judge.score(call, LocalRows(samples), position))


def rewards(workers, *args):
    return score(workers, *args)[1].fetch()["reward"].tolist()


def test_a_trl_function_may_name_only_the_token_ids(spec):
    with workers_of(spec('function = "rewards.py:by_length"', [{}, {}])) as workers:
        assert rewards(workers) == [2, 2]


def test_rows_that_a_trl_function_skips_are_unscored_and_its_logs_arrive(spec):
    rows = [{"solution": "40"}, {"solution": None}, {"solution": "?"}, {}, {"solution": "4"}, {"solution": "100"}]
    with workers_of(spec('function = "rewards.py:sums_only"', rows)) as workers:
        steps = [score(workers, step) for step in (1, 2, 3)]
    assert [scored.fetch()["unscored"].tolist() for _, scored in steps] == [[False, True], [True, True], [False, False]]
    assert [summaries.mean_of("r", scored) | summaries.of_reward_parts("j", scored) for _, scored in steps] == [
        {"r": 40, "j/digits": 2, "j/unscored": 0.5},
        {"r": 0, "j/digits": 1, "j/unscored": 1},
        {"r": 52, "j/digits": 2, "j/unscored": 0},
    ]
    shown = shown_samples({}, *steps[0], None, 1, 2)
    assert [(row["reward"], row["extra"]) for row in shown] == [(40, {"gold": "40"}), (None, {"gold": None})]


def test_the_trainer_state_follows_training_alone_and_survives_a_resume(spec):
    path = spec('function = "rewards.py:progress"', [{}] * 4, [{}] * 2)
    with workers_of(path) as workers:
        assert [rewards(workers, 1), rewards(workers, 2)] == [[0, 6], [30.5, 12]]
        rewards(workers, 2, "holdout")
        state = workers.judge.state_dict()
        assert rewards(workers, 3) == [61, 18]
    with workers_of(path) as workers:
        workers.judge.load_state_dict(state)
        assert rewards(workers, 3) == [61, 18]


@pytest.mark.slow
def test_the_trainer_state_has_every_field_of_transformers():
    from transformers import TrainerState as Theirs

    assert dataclasses.asdict(TrainerState()).keys() == dataclasses.asdict(Theirs()).keys()


def test_a_verl_function_gets_a_null_ground_truth_and_verls_extra_info(spec):
    rows = [{"data_source": "s", "reward_model": {"ground_truth": truth}} for truth in (None, "4")]
    with workers_of(spec('function = "rewards.py:compute_score"', rows)) as workers:
        scored = score(workers)[1].fetch()
    assert (scored["reward"].tolist(), list(scored["reward_parts"])) == ([1, 0], [{"turns": 2}] * 2)


def test_a_class_is_built_with_the_args_and_called_with_columns(spec):
    with workers_of(spec('function = "rewards.py:Scaled", args { scale = 3 }', [{"weight": "2"}] * 2)) as workers:
        assert workers.plan.data["train"].needs == {"judge": ("weight",)}
        assert rewards(workers) == [6, 6]
    (error,) = compile_spec(spec('function = "rewards.py:Scaled"', [{}] * 2)).diagnostics
    assert "`Scaled` needs `scale`" in error.message


def assert_refused(path, message):
    """Both by the quick check of `distrl compile`, and at the start of a run."""
    with pytest.raises(RewardError, match=message) as error:
        workers_of(path)
    assert quick_problem(plan_of(path), "holdout") == str(error.value)


@pytest.mark.parametrize(("function", "column"), [("sums_only", "solution"), ("compute_score", "ground_truth")])
def test_a_column_that_no_row_has_is_refused(spec, function, column):
    path = spec(f'function = "rewards.py:{function}"', [{"data_source": "s", column: None}] * 2, [{"data_source": "s"}])
    assert_refused(path, rf"`{column}`, which no row has. .*holdout.jsonl, row 1")


@pytest.mark.parametrize("other", ["2", 2])
def test_nan_is_no_value_for_a_reward_that_needs_one(spec, other):
    path = spec('function = "rewards.py:Scaled", args { scale = 2 }', [{"weight": other}, {"weight": float("nan")}])
    with pytest.raises((InputError, RewardError), match=r"train.jsonl, row 2.* value .* `weight`"):
        workers_of(path)


def test_nan_in_a_column_of_text_reaches_a_trl_function_as_none(spec):
    with workers_of(spec('function = "rewards.py:sums_only"', [{"solution": "4"}, {"solution": float("nan")}])) as it:
        assert [row["solution"] for row in it.data.draw("train", range(2))["record"]] in (["4", None], [None, "4"])
        assert sorted(rewards(it)) == [0, 4]


@pytest.mark.parametrize(
    ("rule", "answer", "why"),
    [
        ("exact_match", {"target": ["Tay"]}, 'is an object.*column = "reward_model.ground_truth.target"'),
        ("exact_match", [], "is an empty list"),
        ("exact_match", ["Tay", None], "has an item that is null"),
        ("exact_match", [["Tay"]], "has an item that is of the type list"),
        ("exact_match", " ", "is empty"),
        ("exact_match", float("inf"), "is not a finite number"),
        ('regex, args { pattern = "#### ([0-9]+)" }', "Half of 8 is 4. #### 4", "no group of its `pattern` can"),
        pytest.param("math_verify", "$$", "finds no expression", marks=pytest.mark.slow),
    ],
)
def test_an_answer_that_a_rule_cannot_compare_is_refused_in_any_data(spec, rule, answer, why):
    good, bad = ({"reward_model": {"ground_truth": each}} for each in (4, answer))
    path = spec(f"rule = {rule}", [good, good], [good, bad])
    assert_refused(path, rf"reward `judge`: .*holdout.jsonl, row 2: the answer in `reward_model.ground_truth` .*{why}")


@pytest.mark.parametrize(
    ("source", "truth", "why"),
    [
        ("my_quiz", "4", "no grader for the data_source 'my_quiz'"),
        ("openai/gsm8k", "Half of 8 is 4. #### 4", "must be a bare number"),
        ("openai/gsm8k", None, "must be text or a number"),
        ("math_dapo", {"target": "4"}, "must be text or a number"),
    ],
)
def test_what_verls_default_reward_cannot_grade_is_found_before_training(spec, source, truth, why):
    good, bad = ({"data_source": s, "reward_model": {"ground_truth": t}} for s, t in [("math", 4), (source, truth)])
    with pytest.raises(RewardError, match=rf"(?s)before the first step.*holdout.jsonl, row 2.*{why}"):
        workers_of(spec('function = "verl_functions.py:default_score", fallback = 0', [good, good], [good, bad]))


def test_each_cause_of_a_fallback_is_shown_once_and_recorded_at_every_step(spec, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "not-for-logs")
    warnings, lines = [], []
    log = FallbackLog(warnings.append)
    with workers_of(spec('function = "rewards.py:judged", fallback = 0', [{}] * 4)) as workers:
        for step, completions in ((1, ["not-for-logs", "b"]), (2, ["c", "busy"])):
            assert rewards(workers, step, "train", completions) == [0, 0]
            lines += log.record(step, workers.judge.fallbacks())
    causes = ["answered 401 for ***", "answered 401 for c", "answered 429"]
    assert [(it["step"], it["rows"], it["detail"].rpartition("judge ")[2]) for it in lines] == list(
        zip([1, 2, 2], [2, 1, 1], causes, strict=True)
    )
    assert [warning.rpartition("judge ")[2] for warning in warnings] == causes[::2]
    assert "2 samples of step 1 got its `fallback`" in warnings[0]


def test_what_a_reward_logs_beside_its_samples_holds_no_secret(spec, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "not-for-logs")
    with workers_of(spec('function = "rewards.py:quoting"', [{}] * 2)) as workers:
        extras = score(workers, 1, "train", ["not-for-logs", "b"])[1].fetch()["reward_extras"]
    assert extras == [{"reply": {"status": 401, "errors": [f"bad key {key}"]}} for key in ("***", "b")]


def test_a_prompt_that_a_reward_models_template_would_cut_is_refused(spec, model, tmp_path):
    path = spec(
        "model = other, pool = main", [{"prompt": [user("q")]}] * 2, [{"prompt": [system("a"), system("b"), user("q")]}]
    )
    save_model(tmp_path / "judge", "llama", scalar_head=True, **SIZES | {"context": 256})
    model_with_tokenizer(tmp_path / "judge", FORGETFUL)
    model_with_tokenizer(tmp_path / "chat", BARE)
    text = path.read_text()
    text = text.replace(f'"{model}"', f'"{model}", tokenizer = "./chat"').replace("max_tokens = 32", "max_tokens = 48")
    path.write_text(f'{text}model other {{ source = "./judge" }}\n')
    with pytest.raises(InputError, match=r"holdout.jsonl, row 1: .*judge leaves out the content of message 1"):
        DataWorker(plan_of(path), None)
