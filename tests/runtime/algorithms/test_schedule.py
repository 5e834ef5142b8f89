import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from distrl.compiler.plan.calls import Guard
from distrl.compiler.plan.guards import steps_with_any
from distrl.compiler.plan.roles import Optimizer
from distrl.runtime.algorithms.schedule import check_warmups, learning_rate, rate_of
from distrl.runtime.errors import InputError
from tests.compiler.support import RL, planned

TRAIN = "actor.train(samples, loss = ppo_clip(grpo(reward)))"


@pytest.mark.parametrize(("warmup", "steps"), [(0, 0), (4, 4), (0.29, 29), (100, 100)])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_the_rate_is_that_of_transformers_without_its_idle_first_step(schedule, warmup, steps):
    name = "constant_with_warmup" if schedule == "constant" else schedule
    (factor,) = transformers.get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), steps, 100).lr_lambdas
    expected = [2 * step / steps if step <= steps else 2 * factor(step - 1) for step in range(1, 101)]
    optimizer = Optimizer(lr=2.0, warmup=warmup, schedule=schedule)
    assert [learning_rate(optimizer, step, 100) for step in range(1, 101)] == pytest.approx(expected)


@pytest.mark.parametrize("warmup", ["2", "50%"])
@pytest.mark.parametrize(("block", "steps"), [("when step > 8", [9, 10, 11, 12]), ("every 3", [3, 6, 9, 12])])
def test_a_schedule_counts_the_steps_in_which_its_role_trains(block, steps, warmup):
    changes = (f"actor.optimizer.warmup={warmup}", "actor.optimizer.schedule=linear", "actor.optimizer.lr=1")
    plan = planned(RL, (TRAIN, f"{block} {{ {TRAIN} }}"), *changes)
    assert [rate_of(plan, "actor", step, 12) for step in steps] == [0.5, 1, 1, 0.5]


def test_a_warm_up_longer_than_the_passes_is_refused():
    plan = planned(RL, ("steps = 12", "passes = 1"), "actor.optimizer.warmup=10")
    check_warmups(plan, 10)
    with pytest.raises(InputError, match="warmup = 10, and trains in only 9"):
        check_warmups(plan, 9)


GUARD = st.builds(Guard, st.just("every"), st.integers(1, 6)) | st.builds(
    Guard, st.sampled_from(["<", "<=", ">", ">=", "==", "!="]), st.integers(-2, 60).map(lambda value: value / 2)
)


@given(st.lists(st.lists(GUARD, max_size=3), max_size=4), st.integers(0, 70))
def test_steps_are_counted_as_by_visiting_each(uses, last):
    runs = [any(all(guard.holds(step) for guard in use) for use in uses) for step in range(1, last + 1)]
    assert steps_with_any(uses, last) == sum(runs)
