"""How many samples a pass-rate curriculum and uniform draws need, where most prompts are too easy or too hard.

    python -m benchmarks.curriculum

A fifth of the prompts are one-digit sums, which SmolLM2-135M can learn. The rest ask it to repeat a digit, or to
multiply four-digit numbers. Both runs are specs/recipes/curriculum.dsl, and the uniform one lacks its two steps.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from random import Random

from distrl.compiler.driver import compile_spec
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.session import Session

SPECS = Path(__file__).parents[1] / "specs"
LEARNABLE, EASY, HARD = 12, 24, 24
VALIDATION = """
  every 2 { report(held_out = judge.score(rollout.generate(holdout, n = 4))) }
}
data holdout: prompts { path = "../data/sums_holdout.jsonl", batch = all, max_tokens = 32 }
"""


def rows():
    random = Random(0)
    yield from random.sample(
        [json.loads(it) for it in (SPECS / "data/sums_train.jsonl").read_text().splitlines()], LEARNABLE
    )
    for number in range(10, 10 + EASY):
        yield {"prompt": f"{number}, " * 6 + f"{number},", "answer": str(number)}
    for a, b in ((random.randrange(1000, 10000), random.randrange(1000, 10000)) for _ in range(HARD)):
        yield {"prompt": f"Question: What is {a} * {b}?\nAnswer:", "answer": str(a * b)}


def spec(draws):
    text = (SPECS / "recipes/curriculum.dsl").read_text().rstrip().removesuffix("}") + VALIDATION
    return text if draws == "curriculum" else re.sub(r".*custom_step.*\n", "", text).replace("(prompts,", "(questions,")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--score", type=float, default=0.8, help="on held-out sums, sampled at temperature 1")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Session(Path(scratch, "logs")) as session:
        data = Path(scratch, "mixed.jsonl")
        data.write_text("".join(f"{json.dumps(row)}\n" for row in rows()))
        for seed in range(options.seeds):
            for draws in ("uniform", "curriculum"):
                settings = [f"questions.path={data}", "questions.max_tokens=40", "actor.optimizer.lr=5e-6"]
                settings += [f"recipe.seed={seed}", f"recipe.steps={options.steps}", "recipe.checkpoint.final=false"]
                plan = compile_spec(SPECS / "recipes/case.dsl", settings, text=spec(draws)).plan
                session.run(plan, out := Path(scratch, f"{draws}-{seed}"), Observer())
                lines = [json.loads(it) for it in (out / "metrics.jsonl").read_text().splitlines()]
                scores = {it["step"]: it["held_out"] for it in lines if "held_out" in it}
                reached = next((step for step, score in scores.items() if score >= options.score), None)
                idle = sum(it["actor/no_signal"] for it in lines) / len(lines)
                samples = f"{reached * 32:,} samples" if reached else f"not within {options.steps * 32:,} samples"
                print(f"seed {seed}, {draws}: {samples}; {idle:.0%} of groups had no signal; held out:", end=" ")
                print(*(f"{score:.2f}" for score in scores.values()), flush=True)


if __name__ == "__main__":
    main()
