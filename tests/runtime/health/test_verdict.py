import random
from dataclasses import replace

import pytest

from distrl.runtime.executor.device_check import judge_compute
from distrl.runtime.health.links import attribute, in_turns, pairs_across
from distrl.runtime.health.report import Rank
from distrl.runtime.health.verdict import slow_ones

H100 = Rank(pool="main", rank=0, host="a", machine="a", pid=1, device="cuda:0", model="H100", cores=1, rated_flops=1e15)


def noisy(source, seconds, noise=0.02):
    return [seconds * source.gauss(1, noise) for _ in range(6)]


@pytest.mark.parametrize("count", [0, 1, 10, 200])
@pytest.mark.parametrize("lasting", [0, 0.01])
def test_among_1024_ranks_the_slow_ones_are_found_and_no_others(count, lasting):
    """Beside 2% of noise in each sample, healthy ranks may have lasting differences."""
    for seed in range(5):
        source = random.Random(seed)
        slow = set(source.sample(range(1024), count))
        timings = {it: noisy(source, source.gauss(1, lasting) * (1.15 if it in slow else 1)) for it in range(1024)}
        assert slow_ones(timings, 0.05).keys() == slow


def test_one_slow_node_of_two_is_found():
    source = random.Random(0)
    assert slow_ones({it: noisy(source, 2 if it < 8 else 1) for it in range(16)}, 0.05).keys() == set(range(8))


def test_the_tolerance_lies_beyond_the_noise():
    steady, shaky = [1.0] * 6, [0.8, 1.2] * 3
    assert slow_ones({0: steady, 1: [1.04] * 6}, 0.05) == {}
    assert slow_ones({0: steady, 1: [1.06] * 6}, 0.05) == {1: pytest.approx(1.06)}
    assert slow_ones({0: steady, 1: [1.06] * 6}, 0.10) == {}
    assert slow_ones({0: shaky, 1: [1.2 * it for it in shaky]}, 0.05) == {}


def test_one_stall_is_forgiven_and_repeated_stalls_are_not():
    assert slow_ones({0: [1] * 6, 3: [1] * 6, 1: [1, 1, 9, 1, 1, 1], 2: [1, 4, 1, 1, 4, 1]}, 0.05).keys() == {2}


def matmul(flops_by_rank):
    return {"matmul": {rank: [1 / flops] * 6 for rank, flops in flops_by_rank.items()}}


def test_only_like_devices_are_compared():
    older = replace(H100, rank=1, model="A100", rated_flops=3e14)
    assert judge_compute([matmul({H100: 7e14, older: 2.5e14})], 0.05) == []


def test_a_uniformly_slow_cluster_is_judged_by_its_rating():
    findings = judge_compute([matmul({H100: 2e14, replace(H100, rank=1): 2e14})], 0.05)
    assert ["20% of the rated speed" in finding.message for finding in findings] == [True, True]


def test_a_suspect_must_be_slow_in_every_measurement():
    other = replace(H100, rank=1)
    slow, well = matmul({H100: 7e14, other: 5e14}), matmul({H100: 7e14, other: 7e14})
    assert [finding.ranks for finding in judge_compute([slow, slow], 0.05)] == [(other,)]
    assert judge_compute([slow, well], 0.05) == judge_compute([well, slow], 0.05) == []


def blamed(sizes, is_slow):
    """Ranks are (host, place)."""
    source = random.Random(0)

    def measure(pairs):
        return {pair: noisy(source, 1.3 if is_slow(*pair) else 1) for pair in pairs}

    hosts = [[(host, place) for place in range(size)] for host, size in enumerate(sizes)]
    found = attribute(measure(pairs_across(hosts)), measure, lambda one, other: one[0] != other[0], 0.05)
    return set(found.ranks), set(found.paths)


@pytest.mark.parametrize(
    ("sizes", "bad"),
    [
        ([1, 1, 1], {(0, 0)}),
        ([1, 1, 1], {(2, 0)}),
        ([2, 2], {(1, 1)}),
        ([4, 2, 1], {(0, 3)}),
        ([1] * 8, {(2, 0), (4, 0)}),  # the host between them has no healthy neighbour
        ([8] * 128, {(17, place) for place in range(8)} | {(18, 2), (90, 7)}),
        ([8] * 128, set()),
    ],
)
def test_a_slow_link_is_blamed_on_its_own_end(sizes, bad):
    assert blamed(sizes, lambda *ends: bool(bad & set(ends))) == (bad, set())


def test_a_path_that_is_slow_between_two_sound_hosts_is_blamed_on_neither():
    assert blamed([1, 1, 1], lambda one, other: {one[0], other[0]} == {0, 1}) == (set(), {((0, 0), (1, 0))})


def test_a_link_that_was_slow_only_once_is_cleared():
    calls = iter(range(100))
    assert blamed([1] * 4, lambda *ends: next(calls) < 4 and (1, 0) in ends) == (set(), set())


def test_jobs_that_share_something_take_turns():
    assert in_turns(["ab", "bc", "cd", "da", ""], list) == [["ab", "cd", ""], ["bc", "da"]]
