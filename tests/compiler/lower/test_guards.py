from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.compiler.lower.guards import covering, covers
from distrl.compiler.plan.calls import Guard
from distrl.compiler.plan.guards import first_step

GUARDS = st.lists(
    st.builds(Guard, st.just("every"), st.integers(1, 4))
    | st.builds(Guard, st.sampled_from(["<", "<=", ">", ">=", "==", "!="]), st.integers(-2, 24).map(lambda n: n / 2)),
    max_size=3,
)


def steps(guards):
    return {step for step in range(1, 100) if all(guard.holds(step) for guard in guards)}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(GUARDS, GUARDS)
def test_reasoning_agrees_with_trying_every_step(first, second):
    assert first_step(first) == min(steps(first), default=None)
    assert covers(first, first + second)
    assert not covers(first, second) or steps(first) >= steps(second)
    assert steps(covering([first, second])) >= steps(first) | steps(second)
