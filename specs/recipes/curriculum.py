"""Both functions share `state`, which checkpoints hold. It maps a row's id to its latest pass rate."""

import numpy as np

FLOOR = 0.005  # a prompt that always passed or always failed can still come back


def draw(uniform, data_rows, rng, state):
    """The ids of as many rows as a uniform draw has. One that was never tried counts as passing half the time."""
    rates = np.full(data_rows, 0.5)
    rates[list(state)] = list(state.values())
    weights = rates * (1 - rates) + FLOOR
    return rng.choice(data_rows, len(uniform), replace=False, p=weights / weights.sum())


def record(reward, ids, state):
    for id in ids.unique().tolist():
        state[id] = float(reward[ids == id].mean())
