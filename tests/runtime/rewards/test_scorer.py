import multiprocessing
import os
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
import torch

from distrl.compiler.plan.roles import RewardRole, Symbol
from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.errors import InputError
from distrl.runtime.rewards import rules
from distrl.runtime.rewards.scorer import Scorer

FILE = str(Path(__file__).with_name("functions.py"))


def samples(completions, records=None, group=1):
    rows = range(len(completions))
    return Batch(
        {
            "completion": completions,
            "record": records or [{"prompt": "q"}] * len(completions),
            "origin": [f"a.jsonl, row {row // group + 1}" for row in rows],
            "tokens": Ragged.from_rows([torch.tensor([9, 8, row]) for row in rows], torch.int64),
            "targets": Ragged.from_rows([torch.tensor([False, True, True]) for _ in rows], torch.bool),
        }
    )


def scorer(function, **settings):
    return closing(Scorer("judge", RewardRole(function=function and Symbol(FILE, function), **settings)))


def score(function, batch, **settings):
    with scorer(function, **settings) as judge:
        result = judge.score(batch.select(judge.reads))
    return result["reward"].tolist(), list(result["reward_parts"])


def test_our_functions_get_what_they_name_in_the_types_that_they_declare():
    records = [{"prompt": "abc", "answer": 7, "weight": "0.5", "other": 1}] * 2
    assert score("ours", samples(["7", "8"], records), args={"scale": 4})[0] == [15, 13]
    assert score("last_token", samples(["a", "b"]))[0] == [200, 201]


def test_verls_functions_work_unchanged():
    record = {"prompt": "q", "data_source": "sums", "reward_model": {"ground_truth": "7"}}
    batch = samples(["7", "8"] * 8, [record | {"extra_info": {"index": 0}}] * 15 + [record])
    assert score("compute_score", batch) == ([2, 0] * 8, [{"acc": 1, "calls": 1}, {"acc": 0, "calls": 1}] * 8)
    assert score("verl_batched", batch)[0] == [1, 0] * 8


def test_a_column_does_not_replace_a_setting_of_a_verl_function():
    records = [{"prompt": "q", "ground_truth": "7", "score": 55, "format_score": 66}] * 2
    assert score("verl_with_settings", samples(["7", "8"], records), args={"format_score": 0.5})[0] == [1, 0.5]


def test_trls_functions_get_lists_conversations_and_every_column():
    asked = {"prompt": [{"role": "user", "content": "7"}]}
    assert score("trl", samples(["7", "8", "7"], [asked | {"answer": "7"}] * 2 + [asked]))[0] == [2, 0, 0]


def test_a_batch_is_shared_out_in_whole_groups():
    assert score("batch_size", samples(["a"] * 9, group=3), workers=2)[0] == [3] * 3 + [6] * 6


@pytest.mark.parametrize("function", ["unruly", "unruly_batched"])
def test_no_rows_give_no_rewards(function):
    assert score(function, samples([])) == ([], [])


def test_calls_run_in_light_processes_that_end_with_the_scorer():
    imported_torch, parts = score("process_id", samples(["a"] * 6), workers=3)
    pids = {int(part["pid"]) for part in parts}
    assert len(pids - {os.getpid()}) == 3
    assert not any(imported_torch)
    assert not any(map(psutil.pid_exists, pids))


def test_async_calls_run_together_on_one_loop():
    with scorer("meets_the_others", timeout=10) as judge:
        for _ in range(2):
            assert judge.score(samples([str(row) for row in range(20)]))["reward"].tolist() == list(range(20))


def test_a_function_may_use_alarms():
    assert score("with_alarm", samples(["a"]))[0] == [1]


@pytest.mark.parametrize("function", ["unruly", "unruly_batched", "unruly_async"])
def test_a_failure_names_its_row_and_leaves_the_scorer_usable(function):
    messages = {
        "raise": r"raised ZeroDivisionError on a.jsonl, row 2\ncompletion: 'raise'\n"
        r"Traceback.*\n  File \".*functions.py\"(?s:.*)return 1 / 0",
        "nan": "returned NaN on a.jsonl, row 2",
        "huge": "not a finite 32-bit number on a.jsonl, row 2",
        "text": "of the type str, where a number was expected on a.jsonl, row 2",
        "dict": "a dict with no `score` on a.jsonl, row 2",
        "crash": r"crashed its process \(signal 11.* on a.jsonl, row 2(?s:.*)in unruly",
    }
    if function == "unruly_batched":  # in TRL's convention, NaN skips the row
        del messages["nan"]
    with scorer(function) as judge:
        for completion, message in messages.items():
            with pytest.raises(InputError, match=f"reward `judge`: `{function}` .*{message}"):
                judge.score(samples(["fine", completion, "fine"]))
        assert judge.score(samples(["fine"]))["reward"].tolist() == [1]


@pytest.mark.parametrize(
    ("function", "hang"),
    [("unruly", "loop"), ("unruly", "regex"), ("unruly_batched", "sleep"), ("unruly_async", "sleep")],
)
def test_a_hang_is_ended_and_named(function, hang):
    with pytest.raises(InputError, match=r"did not return within its `timeout` of 0.4 s on a.jsonl, row 2") as error:
        score(function, samples(["fine", hang, "fine"]), timeout=0.4)
    assert function == "unruly_async" or "in unruly" in str(error.value)


def test_a_list_of_the_wrong_length_is_refused():
    with pytest.raises(InputError, match=r"length 1 for 3 completions on .*a.jsonl, row 1"):
        score("too_short", samples(["a"] * 3))


@pytest.mark.parametrize("function", ["unruly", "unruly_batched"])
def test_only_failed_rows_fall_back(function):
    completions = ["fine", "raise", "exit", "fine", "sleep", "huge"] + ["fine"] * 26
    rewards, parts = score(function, samples(completions), timeout=0.4, fallback=-1)
    assert rewards == [1 if completion == "fine" else -1 for completion in completions]
    assert parts == [{"fallback": completion != "fine"} for completion in completions]


def test_retries_are_counted():
    rewards, parts = score("fails_once", samples(["fine", "flaky", "none"]), retries=2, fallback=0)
    assert rewards == [1, 1, 0]
    assert [(part["retries"], part["fallback"]) for part in parts] == [(0, 0), (1, 0), (2, 1)]


def test_a_process_that_is_killed_once_costs_no_score(tmp_path):
    assert score("unruly", samples(["fine", str(tmp_path / "killed"), "fine"]), fallback=0)[0] == [1, 1, 1]
    assert (tmp_path / "killed").exists()


def test_mistakes_in_the_role_show_before_any_sample(tmp_path):
    with pytest.raises(InputError, match="unexpected keyword argument 'scal'"):
        scorer("ours", args={"scal": 1})
    (tmp_path / "broken.py").write_text("import absent_package")
    with pytest.raises(InputError, match=r"(?s)reward `judge`: .*broken.py.*No module named 'absent_package'"):
        Scorer("judge", RewardRole(function=Symbol(str(tmp_path / "broken.py"), "f")))


def test_a_stuck_function_and_its_children_die_with_their_parent(tmp_path):
    note = tmp_path / "pids"
    parent = multiprocessing.get_context("fork").Process(
        target=score, args=("stuck_with_a_child", samples([str(note)]))
    )
    parent.start()
    deadline = time.monotonic() + 30
    while not (note.exists() and note.read_text()) and time.monotonic() < deadline:
        time.sleep(0.02)
    orphans = [psutil.Process(int(pid)) for pid in note.read_text().split()]
    parent.kill()
    parent.join()

    def alive():
        with suppress(psutil.NoSuchProcess):
            return [orphan for orphan in orphans if orphan.is_running() and orphan.status() != psutil.STATUS_ZOMBIE]

    while alive() and time.monotonic() < deadline:
        time.sleep(0.02)
    survivors = alive() or []
    for survivor in survivors:
        survivor.kill()
    assert not survivors


def test_rules_find_the_answers_column():
    records = [{"prompt": "q", "answer": 7, "gold": "8"}, {"prompt": "q", "reward_model": {"ground_truth": ["a", "8"]}}]
    assert score(None, samples([" 7\n", "8"], records), rule="exact_match")[0] == [1, 1]
    args = {"pattern": r"is (\d+)", "column": "gold"}
    assert score(None, samples(["is 7", "it is 8."], records[:1] * 2), rule="regex", args=args)[0] == [0, 1]
    assert score(None, samples(["ab", "b"]), rule="regex", args={"pattern": "^a"})[0] == [1, 0]
    with pytest.raises(InputError, match=r"row 1 has no value in `answer` or `reward_model.ground_truth`"):
        score(None, samples(["a"]), rule="exact_match")


def test_math_verify_accepts_an_equal_expression():
    pytest.importorskip("math_verify")
    completions = [r"so it is $\boxed{0.5}$", "The answer is 1/3"]
    assert [rules.math_verify(completion, r"\frac{1}{2}") for completion in completions] == [1, 0]


def test_math_verify_reads_an_escaped_dollar_and_a_small_float():
    pytest.importorskip("math_verify")
    assert [rules.math_verify(r"\boxed{5}", r"\$5"), rules.math_verify(r"\boxed{0.00001}", 1e-5)] == [1, 1]


@pytest.mark.parametrize(
    ("pattern", "completion", "answer"),
    [
        (r"\((\d+)\)", "(4)", 4),
        (r"[(]([^)]+)[)]", "(a b)", "a b"),
        (r"(?i)is (?P<word>[a-z]+)", "is Tay", "Tay"),
        (r"=(\s+\d+)", "= 4", "4"),
        (r"(?:x|y)(a)|((b)+)", "bb", ["c", "bb"]),
        (r"(\d+(?= kg))", "4 kg", 4.0),
        (r"(true|false)", "true", True),
    ],
)
def test_an_answer_that_can_match_is_not_refused(pattern, completion, answer):
    assert rules.regex(completion, pattern, answer) == 1
    assert rules.why_incomparable(RewardRole(rule="regex", args={"pattern": pattern}), answer) is None
