import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from distrl.compiler.plan.experiment import Data
from distrl.runtime.data.dataset import Dataset
from distrl.runtime.data.order import MixtureOrder, Order


@pytest.mark.parametrize("weights", [(3, 1), (0.1, 0.2, 0.7), (1, 1, 1), (1000, 1, 7, 7)])
def test_any_batch_has_each_sources_share_and_the_rows_of_one_endless_order(weights):
    def mixture():
        return MixtureOrder("mix", {f"s{at}": (weight, 10) for at, weight in enumerate(weights)}, True, 0)

    whole = mixture().rows_at(range(3000))
    for start in range(0, 2900, 37):
        assert mixture().rows_at(range(start, start + 64)) == whole[start : start + 64]
        counts = Counter(row // 10 for row in whole[start : start + 64])
        assert all(abs(counts[at] - 64 * weight / sum(weights)) < len(weights) for at, weight in enumerate(weights))
    first = [row for row in whole if row < 10]
    assert all(sorted(first[at : at + 10]) == list(range(10)) for at in range(0, len(first) - 10, 10))
    assert first[:10] != first[10:20]


def test_a_pass_has_the_order_that_stored_runs_had():
    order = Order("train", 1000, True, 3)
    assert order.rows_at(range(1000)) == order._random(0).permutation(1000).tolist()
    assert order._of_pass(0).dtype == np.uint32


def test_sources_have_their_own_columns_and_without_weights_each_row_comes_once(model, tmp_path):
    (tmp_path / "a.csv").write_text("Question,answer\na0,0\na1,1\n")
    (tmp_path / "b.jsonl").write_text("".join(json.dumps({"prompt": f"b{n}", "answer": n}) + "\n" for n in range(3)))
    data = Data(kind="prompts", model="m", batch=None, max_tokens=9)
    sources = {
        "a": replace(data, paths=(str(tmp_path / "a.csv"),), columns={"prompt": "question"}),
        "b": replace(data, paths=(str(tmp_path / "b.jsonl"),)),
    }
    batch = Dataset("mix", replace(data, sources=sources), model, 0).batch(range(5))
    found = sorted(zip(batch["id"].tolist(), batch["source"], (it["answer"] for it in batch["record"]), strict=True))
    assert found == [(0, "a", "0"), (1, "a", "1"), (2, "b", 0), (3, "b", 1), (4, "b", 2)]
