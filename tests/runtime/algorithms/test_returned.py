"""What a step of the user's may return, and what it is told otherwise."""

import numpy as np
import pytest
import torch

from distrl.compiler.plan.calls import Conform, Value
from distrl.runtime.algorithms.returned import prompts_in, samples_in, values_in, wrapped
from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.records import number_in
from distrl.runtime.errors import InputError, RunError

ROWS = [FileRow(f"row {id}", {"prompt": str(id)}, (), {}) for id in range(5)]
LENGTHS = torch.tensor([2, 1, 2, 1])
TOKENS = [[7, 1, 2], [7, 3], [8, 4, 5], [8, 6]]
SAMPLES = Batch(
    {
        "tokens": Ragged.from_rows(list(map(torch.tensor, TOKENS))),
        "targets": Ragged.from_rows([torch.arange(len(row)) > 0 for row in TOKENS]),
        "sampled_log_probs": Ragged(torch.zeros(6), LENGTHS),
        "length": LENGTHS + 1,
        "trained": LENGTHS,
        "shared": torch.ones(4, dtype=torch.int64),
        "group": torch.tensor([0, 0, 1, 1]),
    }
)


def read(type, result):
    value = Value(type=type, rows=4, group=2, prompt_tokens=1, new_tokens=2)
    call = Conform(id="c", returned="f", rows="r", maker="mine", result=value)
    if type == "prompts":
        return prompts_in(call, wrapped(result), 3, ROWS)
    return (
        samples_in(call, wrapped(result), SAMPLES) if type == "samples" else values_in(call, wrapped(result), LENGTHS)
    )


def test_prompts_are_ids_or_rows_and_an_edited_row_is_a_new_one():
    assert read("prompts", np.array([4, 0])) == read("prompts", [torch.tensor(4), np.int64(0)]) == [4, 0]
    drawn = Batch({"id": torch.tensor([1, 2]), "record": [{"prompt": "1"}, {"prompt": "2, with a hint"}]})
    assert read("prompts", drawn) == [1, {"prompt": "2, with a hint"}]


def test_samples_stay_with_their_prompt():
    for chosen in ([3, 0, 2], [1, 0, 1, 1], torch.tensor([True, False, True, True])):
        kept = read("samples", chosen)
        assert (kept["group"].tolist(), [row.tolist() for row in kept["tokens"]]) == (
            [0, 1, 1],
            [TOKENS[0], *TOKENS[2:]],
        )
    assert read("samples", SAMPLES.with_columns({"group": torch.zeros(4)}))["group"].tolist() == [0, 0, 1, 1]
    assert len(read("samples", [])) == 0


def test_a_step_may_leave_a_row_unscored():
    result = read("rewards", [1, float("nan"), 0, 2])
    assert (result["reward"].tolist(), result["unscored"].tolist()) == ([1, 0, 0, 2], [False, True, False, False])


def test_advantages_are_for_each_row_or_each_token():
    for given in ([1, 0, 2.5, 3], [[1, 1], [0], [2.5, 2.5], [3]], Batch({"own": torch.tensor([1, 0, 2.5, 3])})):
        result = read("advantages", given)
        assert result["advantages"].values.tolist() == [1, 1, 0, 2.5, 2.5, 3]
        assert result["signal"].tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("type", "result", "expected"),
    [
        ("prompts", None, "None, where a list of row ids"),
        ("prompts", [0, 1, 2, 3], "4 of them, and must return from 1 to the 3"),
        ("prompts", [5], "the id 5, and the data's rows have ids from 0 to 4"),
        ("prompts", [True], "a value of the type bool among them"),
        ("samples", [9], "no batch, mask or list of row numbers"),
        ("samples", None, "None that is no batch"),
        ("samples", [0, 0, 1], "3 samples of one prompt, and the plan has room for 2"),
        ("samples", SAMPLES.select(["tokens"]), "without the column `targets`"),
        ("samples", SAMPLES.with_columns({"trained": LENGTHS + 1}), "in whose row 0 .* disagree"),
        ("rewards", [1.0], "1 of them for 4 rows"),
        ("rewards", ["a"] * 4, "does not hold numbers"),
        ("rewards", [[1, 1], [0], [2, 2], [3]], "several numbers for a row"),
        ("advantages", [[1], [0], [2, 2], [3]], r"the shape \[1\] for row 0, which has 2 trained tokens"),
        ("advantages", [float("nan")] * 4, "that `mine` returned are not finite"),
    ],
)
def test_what_does_not_fit_is_named(type, result, expected):
    with pytest.raises(RunError, match=expected):
        read(type, result)


def test_a_numeric_column_may_be_text_or_a_flag():
    assert [number_in({"Level": it}, "level", "row 1") for it in (2, " 0.5", True, "FALSE")] == [2, 0.5, 1, 0]
    for bad in ("0,5", [1], float("inf"), None, ""):
        with pytest.raises(InputError, match="row 1: the pipeline computes with the column `level`"):
            number_in({"level": bad}, "level", "row 1")
