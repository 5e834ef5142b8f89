import pickle
from unittest.mock import patch

import psutil
import pytest
import ray
import torch

from distrl.runtime import Batch, Parallel, Placed
from distrl.runtime.errors import RunError
from distrl.runtime.workers.stored import StoredRows, store
from tests.runtime.workers.probe import large
from tests.support.batches import as_rows, numbered

pytestmark = pytest.mark.slow


def test_rows_are_resharded_between_layouts_and_sets(make_group, lone):
    wide, narrow, single = make_group(), make_group(parallel=Parallel(dp=2, tp=2)), make_group(where=lone)
    result = wide.shift(single.shift(narrow.shift(wide.shift(single.make(11))))).get()
    assert as_rows(result) == as_rows(numbered(11).with_columns({"x": torch.arange(4, 15)}))
    assert result.meta == {"step": 7}


def test_futures_inside_containers_arrive_whole(make_group):
    group = make_group()
    made = group.make(5)
    nested = {"a": [made.select(["x"])], "b": group.mean(made)}
    seen = group.each(lambda _, it: (it["a"][0].columns, len(it["a"][0]), it["b"]["x"]), nested).get()
    assert seen == [(("x",), 5, 2)] * 4


def test_a_reader_fetches_only_the_blocks_and_columns_that_it_asks_for(make_group):
    def read(_, source, rows):
        with patch("ray.get", wraps=ray.get) as get:
            batch = source.fetch(rows, ["tokens"])
        return as_rows(batch), sum(len(call.args[0]) for call in get.call_args_list)

    group = make_group()
    spread = group.shift(group.make(12))  # four blocks of three rows, each with four columns and metadata
    for rows, blocks in [([4, 3, 4], 1), ([11, 0], 2), (range(2, 7), 3), ([], 1)]:
        expected = as_rows(numbered(12).select(["tokens"]).index(rows))
        assert group.each(read, spread.lazy(), rows).get() == [(expected, 2 * blocks)] * 4


@pytest.mark.parametrize(("only_node", "fetched_rows"), [(False, 16), (True, 48)])
def test_large_results_are_cut_up_for_readers_on_other_nodes(lone, only_node, fetched_rows):
    batch = large(None, 48)
    source = StoredRows.of(store(batch, may_inline=False, only_node=only_node))
    with patch("ray.get", wraps=ray.get) as get:
        assert torch.equal(source.fetch(range(20, 24))["x"], batch["x"][20:24])
    assert sum(packed.size for packed in ray.get(get.call_args.args[0])) // 2**20 == fetched_rows
    for rows in (range(48), range(15, 33), [47, 0, 16]):
        assert torch.equal(source.fetch(rows)["x"], batch["x"][list(rows)])


def test_ranks_choose_their_rows_and_the_result_is_in_order(make_group):
    def work(worker, source):
        rows = [[6, 0, 3], None, [5, 1], [2, 4]][worker.rank]
        return rows and Placed(source.fetch(rows), rows)

    group = make_group()
    placed = group.call("each", [work, group.make(7).lazy()], dispatch="placed")
    assert as_rows(placed.get()) == as_rows(group.shift(placed, by=0).get()) == as_rows(numbered(7))
    assert placed.lazy().get().fetch([5, 2])["text"] == ["row 5", "row 2"]
    twice = group.call("each", [lambda *_: Placed(numbered(1), [0])], dispatch="placed")
    with pytest.raises(RunError, match="row 0 is one too many"):
        twice.get()


@pytest.mark.parametrize("width", [1, 2**15, 3 * 2**20])
def test_writing_into_an_input_harms_no_other_reader(make_group, width):
    def scribble(_, batch):
        batch["x"].add_(1)
        batch["objects"][0].add_(1)
        return batch

    group = make_group(parallel=Parallel(dp=2, tp=2))
    batch = Batch({"x": torch.zeros(2, width), "objects": [torch.zeros(width), torch.zeros(width)]})
    once = group.rows(scribble, batch)
    once.get()["x"].add_(100)
    for result, expected in [(group.rows(scribble, once).get(), 2), (once.get(), 1), (batch, 0)]:
        assert result["x"].eq(expected).all()
        assert torch.cat(result["objects"]).eq(expected).all()


def test_a_call_sees_its_argument_as_it_was(make_group):
    batch = Batch({"x": torch.zeros(4, 2**15)})
    pending = make_group().shift(batch)
    batch["x"].fill_(7)
    assert pending.get()["x"].unique().tolist() == [1]


def test_a_shard_is_stored_once_for_all_its_peers(make_group):
    group = make_group(parallel=Parallel(dp=2, tp=2))
    with patch("ray.put", wraps=ray.put) as put:
        future = group.shift(large(None, 4))
    future.wait()
    assert [round(call.args[0].size / 2**20) for call in put.call_args_list] == [2, 2]
    assert [reply.result.blocks is not None for _, reply in sorted(future.call.replies.items())] == [True, False] * 2


def test_rows_between_workers_never_reach_the_driver(make_group):
    group = make_group()
    future = group.shift(group.make(8))
    assert future.rows() == 8
    received = b"".join(pickle.dumps(reply) for reply in future.call.replies.values())
    assert b"text" in received
    assert b"row 3" not in received


@pytest.mark.long
def test_the_drivers_memory_is_flat_over_steps_and_batch_sizes(make_group, lone):
    source, group = make_group(where=lone), make_group()

    def resident_after(steps, rows):
        for _ in range(steps):
            made = source.call("each", [large, rows], dispatch="rank_zero")
            assert group.mean(group.shift(made)).get()["x"] == pytest.approx((rows + 1) / 2)
        return psutil.Process().memory_info().rss

    warm = resident_after(30, 1)
    assert resident_after(200, 1) - warm < 8 * 2**20
    assert resident_after(1, 100) - warm < 8 * 2**20
    ray_holds = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
    assert len(ray_holds) < 100


def test_a_missing_column_is_named(make_group):
    group = make_group()
    with pytest.raises(RunError, match=r"result of `Probe\.make`: the batch has no column `y`"):
        group.shift(group.make(3).select(["y"])).get()
