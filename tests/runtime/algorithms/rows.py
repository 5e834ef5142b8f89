"""A batch of three groups of four rows, with lengths from one token up."""

from pathlib import Path
from random import Random

import torch

from distrl.compiler.plan.calls import Filter
from distrl.compiler.plan.formulas import inputs_in
from distrl.compiler.plan.roles import Symbol
from distrl.compiler.plan.schedules import at_step
from distrl.runtime.algorithms.arithmetic import compute
from distrl.runtime.algorithms.choosing import kept_rows
from distrl.runtime.batch import Batch, Ragged
from tests.compiler.support import RL, pipeline, planned

LENGTHS = [3, 1, 5, 2, 6, 6, 1, 4, 2, 3, 7, 1]
SAMPLES = Batch({"trained": torch.tensor(LENGTHS), "group": torch.tensor([5] * 4 + [2] * 4 + [9] * 4)})


def drawn(seed, centre=0.0, spread=1.0):
    random = Random(seed)
    return [[random.gauss(centre, spread) for _ in range(length)] for length in LENGTHS]


def repeated(per_row):
    return [[value] * length for value, length in zip(per_row, LENGTHS, strict=True)]


def each_token(function, *tables):
    return [list(map(function, *rows)) for rows in zip(*tables, strict=True)]


def flat(rows):
    return [value for row in rows for value in row]


def ragged(rows):
    return Ragged.from_rows([torch.tensor(row) for row in rows])


def users(name):
    return Symbol(str(Path(__file__).with_name("functions.py")), name)


def computed(expression, **values):
    """Through the compiler. `a` and `b` are rewards, `p` and `q` log-probs, `adv` advantages and `n` row values."""
    made = {"a": "judge.score(samples)", "b": "judge.score(samples)", "n": "samples.length"}
    made |= {"p": "actor.log_probs(samples)", "q": "actor.log_probs(samples)", "adv": "grpo(judge.score(samples))"}
    lines = ["samples = rollout.generate(questions, n = 4)", *(f"{name} = {it}" for name, it in made.items())]
    plan = planned(RL, pipeline("\n".join([*lines, f"report(it = {expression})"])))
    call = at_step(plan.calls[-2], 3, 5)
    inputs = {it.id: values[it.result.names[0]] for it in plan.calls if it.id in inputs_in(call.formula)}
    return compute(call, torch.tensor(LENGTHS), inputs), call.result


def informative_rows(samples, rewards):
    kept = kept_rows(Filter(id="f", samples="s", rewards="r"), samples, rewards)
    return torch.isin(torch.arange(len(samples)), kept)
