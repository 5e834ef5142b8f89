"""Which rows a run draws, and when its passes end."""

from collections import Counter

import pytest

from distrl.runtime.data.order import Order, Place, Positions
from tests.support.runs import SPECS, plan_of

SPEC = """
experiment counted { passes = 1 }
model tiny { family = llama, layers = 1, hidden = 8, heads = 1, vocab = 32, context = 32, tokenizer = "org/name" }
pool main { device = cpu }
data rows: examples { path = "data/sums_worked.jsonl", batch = 4, max_tokens = 16 }
role student: policy { model = tiny, pool = main, optimizer { lr = 1e-3 } }
pipeline { TRAIN }
"""
TRAIN = "student.train(rows, loss = cross_entropy())"


def positions_of(rows, *settings, pipeline=TRAIN, position=0):
    plan = plan_of(SPECS / "counted.dsl", *settings, text=SPEC.replace("TRAIN", pipeline))
    return Positions(plan, {"rows": Place(position=position, rows=rows)})


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("batch", [1, 3, 4, 10, "all"])
def test_passes_take_every_row_that_often(shuffle, batch):
    positions, order = positions_of(10, "counted.passes=3", f"rows.batch={batch}"), Order("rows", 10, shuffle, 0)
    batches = [order.rows_at(positions.take("rows")) for _ in range(positions.last_step(0))]
    assert Counter(row for rows in batches for row in rows) == dict.fromkeys(range(10), 3)
    assert {len(rows) for rows in batches[:-1]} == {10 if batch == "all" else batch}
    assert batches[-1]


def test_steps_never_shorten_a_batch():
    positions = positions_of(10, "counted.steps=5")
    assert [positions.take("rows") for _ in range(5)] == [range(start, start + 4) for start in range(0, 20, 4)]
    assert positions.can_refill("rows")


def test_a_share_of_a_pass_is_not_rounded_up_by_floats():
    assert positions_of(100, "counted.passes=0.07", "rows.batch=1").last_step(0) == 7


def test_a_refill_takes_a_whole_batch_from_what_is_left():
    positions = positions_of(10)
    positions.take("rows")
    assert (positions.last_step(1), positions.can_refill("rows")) == (3, True)
    positions.take("rows")
    assert (positions.last_step(1), positions.can_refill("rows")) == (2, False)


@pytest.mark.parametrize(
    ("guard", "done", "position", "last"),
    [("every 3", 0, 0, 9), ("every 3", 4, 4, 9), ("when step > 5", 0, 0, 8), ("when step <= 2", 0, 0, 2)],
)
def test_only_steps_that_draw_count(guard, done, position, last):
    assert positions_of(10, pipeline=f"{guard} {{ {TRAIN} }}", position=position).last_step(done) == last


def test_fewer_passes_than_are_done_leave_no_step():
    assert positions_of(10, position=14).last_step(4) == 4
