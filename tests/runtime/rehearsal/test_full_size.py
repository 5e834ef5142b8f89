"""Plans at full size on the simulated GPU: the ledger's counts, and the compiler's estimates against them."""

import re
from contextlib import closing

import pytest

from benchmarks import ledger
from distrl.runtime.rehearsal.full_size import Simulator
from tests.compiler.estimate.specs import plan_of, time_of
from tests.runtime.rehearsal.drawn_specs import drawn_spec

pytestmark = pytest.mark.slow
QUICK = (0, 1, 2, 3)


@pytest.fixture(scope="module")
def simulator():
    with closing(Simulator(1)) as simulator:
        yield simulator


@pytest.mark.parametrize("seed", [pytest.param(it, marks=[] if it in QUICK else pytest.mark.long) for it in range(63)])
def test_the_estimate_is_never_under_the_peak_and_at_most_16_percent_over(simulator, seed):
    text, plan = drawn_spec(seed)
    for result in simulator.run(plan).values():
        assert result.peak_bytes <= result.estimate_bytes <= 1.16 * result.peak_bytes, text


def test_a_training_pass_counts_the_textbooks_flops_and_never_waits(simulator):
    _, cost = ledger.measure(simulator, "7B, dp 8, one row of 4k")
    tokens, layers, hidden, head = 4095, 28, 3584, 152_064 * 3584
    matrices = layers * hidden * (2 * hidden + 2 * 512 + 3 * 18_944)
    attention = 3.5 * layers * 2 * tokens**2 * hidden
    assert cost.flops == pytest.approx(6 * tokens * matrices + 8 * tokens * head + attention, rel=1e-6)
    assert cost.syncs == 0
    # No estimate may promise more than the roofline allows.
    estimated = time_of(ledger.plan_of("7B, dp 8, one row of 4k"), "actor.train").parts["compute"]
    assert cost.roofline_seconds < estimated < 1.5 * cost.roofline_seconds


@pytest.mark.parametrize(
    ("case", "weights", "token"), [("7B decoding", 14.14e9, 57_344), ("30B-A3B decoding", 15.1e9, 24_576)]
)
@pytest.mark.long
def test_a_decoding_step_reads_weights_and_cache_once_and_never_waits(simulator, case, weights, token):
    _, cost = ledger.measure(simulator, case)
    least = weights + 256 * 2046 * token
    assert least < cost.bytes_moved < 1.2 * least
    assert cost.syncs == 0
    assert cost.launches < 60


@pytest.mark.long
def test_a_prompts_keys_are_not_saved_for_each_sample(simulator):
    sizes = "train.max_tokens=4096", "rollout.max_new_tokens=64", "actor.parallel.pp=1", "train.batch=4", "main.nodes=1"

    def growth(samples):
        text = (
            (ledger.SPECS / "grpo_7b.dsl")
            .read_text()
            .replace("n = 8", f"n = {samples}")
            .replace("micro_batch = 2", "micro_tokens = 8000")
        )
        return simulator.run(
            plan_of(text.replace("updates = 4", "updates = 1").replace("batch = 500", "batch = 4"), *sizes)
        )["actor"].peak_bytes

    # The 14 further samples have 896 tokens. Copies of the prompt's keys and values would take 1.6 GB more.
    assert growth(16) - growth(2) < 896 * 28 * 80_000 + 0.3e9


@pytest.mark.parametrize("seed", [4, *(pytest.param(it, marks=pytest.mark.long) for it in (1, 17, 21, 27, 38, 43))])
def test_the_estimate_covers_muon(simulator, seed):
    text = re.sub(r"offload = .*", "", drawn_spec(seed)[0]).replace("lr = 1e-5", "kind = muon, lr = 1e-5")
    for result in simulator.run(plan_of(text)).values():
        assert result.peak_bytes <= result.estimate_bytes <= 1.15 * result.peak_bytes, text
