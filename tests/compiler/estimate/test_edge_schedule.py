import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.compiler.estimate.edge_simulation import Costs, DeadlockError, derive_lags, pipeline_seconds, simulate
from distrl.compiler.plan.edge_schedule import EDGE, order, route
from distrl.compiler.plan.file import plan_to_json, read_plan
from tests.compiler.support import compiled, planned


@st.composite
def costs(draw):
    hops = tuple(route(draw(st.integers(1, 4)), draw(st.booleans())))
    seconds = draw(st.tuples(*(st.integers(hop.work == "turn", 9) for hop in hops)))
    return Costs(hops, seconds, latency=draw(st.integers(0, 20)), transfer=draw(st.integers(0, 6)))


@settings(max_examples=60, deadline=None)
@given(costs(), st.integers(1, 12), st.data())
def test_a_schedule_ends_however_wrong_its_costs_were(assumed, count, data):
    actual = assumed._replace(
        seconds=data.draw(st.permutations(assumed.seconds)), latency=data.draw(st.integers(0, 50))
    )
    assert simulate(actual, derive_lags(assumed), count) >= count * max(actual.loads.values())


@settings(max_examples=40, deadline=None)
@given(costs())
def test_a_full_pipeline_runs_at_the_pace_of_its_busiest_part(costs):
    lags = derive_lags(costs)
    count = 5 * max(lags) + 20
    shorter, longer = simulate(costs, lags, count), simulate(costs, lags, 2 * count)
    assert (longer - shorter) / count == pytest.approx(costs.period, rel=0.05)
    assert pipeline_seconds(costs, lags, 2 * count) == pytest.approx(longer, rel=0.05)


def test_without_lags_every_micro_batch_makes_the_whole_trip_alone():
    costs = Costs(tuple(route(2, True)), (1, 2, 3, 4, 5, 6, 7), latency=10, transfer=0.5)
    assert simulate(costs, [0] * 7, 3) == 3 * (28 + 4 * 10.5)


def test_the_simulation_finds_a_deadlock():
    # The edge wants a gradient back before it sends the second micro-batch, which the cloud wants first.
    costs = Costs(tuple(route(1, True)), (1.0,) * 5)
    with pytest.raises(DeadlockError):
        simulate(costs, (0, 0, 0, 1, 0), 2)


def test_the_cloud_alternates_forward_and_backward_after_its_warm_up():
    hops = route(1, True)
    tasks = [f"{hops[place].work[0]}{number}" for place, number in order(hops, (0, 0, 1, 2, 3), 0, 4)]
    assert tasks == ["f0", "f1", "f2", "b0", "f3", "b1", "b2", "b3"]
    assert len(order(hops, (0, 0, 1, 2, 3), EDGE, 4)) == 12


def test_a_longer_link_keeps_more_in_flight_and_memory_counts_it(tmp_path):
    near, far = (planned("edge_cloud.dsl", f"student.edge.latency={delay}") for delay in ("1ms", "300ms"))
    assert far.roles["student"].edge.lags.training[-1] > near.roles["student"].edge.lags.training[-1] + 4
    for close, distant in zip(near.estimate.devices, far.estimate.devices, strict=True):
        assert distant.peak.total > close.peak.total
    assert far.estimate.links["student"].bubble > near.estimate.links["student"].bubble
    (tmp_path / "plan.json").write_text(plan_to_json(far))
    assert read_plan(tmp_path / "plan.json") == far


SITE = (
    "+pool site { device = cpu }",
    "student.edge.pool=site",
    "main.devices_per_node=2",
)
SYNC = (
    "+role writer: generator { model = tiny, pool = main, max_new_tokens = 4 }",
    ("cross_entropy())", "cross_entropy())\n  writer.sync(student)"),
)


@pytest.mark.parametrize(
    ("named", "changes"),
    [
        ("cp = 2", ["student.parallel.cp=2"]),
        ("cp = 2", ["student.parallel.cp=2", "student.parallel.tp=auto"]),
        ("vpp = 2", ["student.parallel.pp=2", "student.parallel.vpp=2", "tiny.layers=6"]),
        ("fp16", ["tiny.dtype=fp16"]),
        ("LoRA", ["student.lora.rank=2", "student.edge.first_layers=0", "student.edge.last_layers=0"]),
        ("sync", SYNC),
        (
            "moe_aux_loss_coeff",
            ["tiny.family=mixtral", "tiny.experts=4", "tiny.top_k=2", "student.megatron.moe_aux_loss_coeff=0.01"],
        ),
    ],
)
def test_what_a_split_lacks_is_an_error_that_names_it(named, changes):
    result = compiled("tiny_sft.dsl", *SITE, *changes)
    (message,) = (each.message for each in result.diagnostics if each.code == "unsupported-with-edge")
    assert named in message
    assert result.plan is None
