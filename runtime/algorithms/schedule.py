"""The learning rate is a function of the step alone, so a checkpoint needs no state for it."""

import math

from distrl.compiler.plan.guards import training_steps
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import Optimizer
from distrl.runtime.errors import InputError


def learning_rate(optimizer: Optimizer, step: int, last_step: int) -> float:
    """It reaches `lr` at step `warmup`, and would reach `min_lr` one step after the last, so that every step learns."""
    # In floats, 29% of 100 falls just short of 29.
    warmup = optimizer.warmup if optimizer.warmup >= 1 else int(round(optimizer.warmup * last_step, 6))
    if step <= warmup:
        return optimizer.lr * step / warmup
    done = (step - 1 - warmup) / (last_step - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return optimizer.min_lr + (optimizer.lr - optimizer.min_lr) * factors[optimizer.schedule]


def rate_of(plan: Plan, role: str, step: int, last_step: int) -> float:
    """A role's schedule counts only the steps in which it trains."""
    training = plan.model_roles[role].training
    assert training is not None
    done, total = (training_steps(plan.calls, role, end) for end in (step, max(step, last_step)))
    return learning_rate(training.optimizer, done, total)


def check_warmups(plan: Plan, last_step: int) -> None:
    """The compiler cannot, where `passes` sets the run's length."""
    for name, role in plan.model_roles.items():
        steps = training_steps(plan.calls, name, last_step)
        if role.training and 0 < steps < role.training.optimizer.warmup:
            raise InputError(
                f"`{name}` has warmup = {role.training.optimizer.warmup:g}, and trains in only {steps:,} of this run's "
                "steps, so it would never reach its `lr`. Lower `warmup`, or write it as a share such as `10%`"
            )
