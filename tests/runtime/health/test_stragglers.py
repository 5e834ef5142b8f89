import random

from distrl.runtime.health.stragglers import StragglerDetector
from distrl.runtime.health.timings import ComputeTiming


def timings(source, slowdown=1.0, tokens=1000, length=100, count=10):
    """A pass, a token and a pair each have a cost."""
    pairs = tokens * length / 2
    seconds = slowdown * (0.5 + tokens * 1e-3 + pairs * 1e-5)
    return [ComputeTiming(seconds * source.gauss(1, 0.02), 1, tokens, pairs) for _ in range(count)]


def named(readings):
    """For each reading, each rank's settings. Gives (reading, rank, compared with)."""
    source, watch = random.Random(0), StragglerDetector(0.05)
    verdicts = [watch.add([timings(source, **rank) for rank in ranks]) for ranks in readings]
    return [(number, rank, slow.than) for number, verdict in enumerate(verdicts) for rank, slow in verdict.items()]


WELL, SLOW = {}, {"slowdown": 1.2}


def test_a_slow_rank_is_named_at_its_second_reading_and_again_after_a_recovery():
    readings = [[WELL, SLOW]] * 4 + [[WELL, WELL]] * 2 + [[WELL, SLOW]] * 2
    assert named(readings) == [(1, 1, "its peers"), (7, 1, "its peers")]


def test_what_an_outlier_hides_does_not_become_the_norm():
    readings = [[WELL] * 3] * 3 + [[SLOW, SLOW, {"slowdown": 3}]] * 10 + [[SLOW] * 3] * 2
    assert {rank for _, rank, _ in named(readings)} == {0, 1, 2}


def test_a_passing_slowness_is_ignored():
    assert named([[WELL, WELL], [WELL, SLOW]] * 5) == []


def test_ranks_that_all_slow_down_are_judged_by_their_past():
    assert named([[WELL, WELL]] * 5 + [[SLOW, SLOW]] * 3) == [(6, 0, "it did earlier"), (6, 1, "it did earlier")]


def test_other_work_is_not_slowness():
    assert named([[WELL, {"tokens": 10}, {"tokens": 5000}, {"length": 4000}]] * 6) == []
    assert named([[{"length": 100 * 2**step}] for step in (0, 0, 0, 0, 1, 2, 3, 4)]) == []


def test_short_readings_add_up():
    assert named([[{"count": 1}, SLOW | {"count": 1}]] * 10) == [(9, 1, "its peers")]
