"""Times `distrl inspect` on 100,000 rows as a whole process. The target is 10 s on 2 cores.

python -m benchmarks.inspect_rows [--model ID_OR_FOLDER] [--rows N] [--all]

The floor is a process that loads the same tokenizer with transformers and parses the file's JSON, and no more.
"""

import argparse
import compileall
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.lint import ROOT, measure

FLOOR = """import json, sys
from transformers import AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1])
for line in open(sys.argv[2]): json.loads(line)"""
WORDS = "the of a train leaves station at miles per hour how many apples does she have left after 12 7 340 each day"
HEAD = """experiment bench {{ steps = 1 }}
model smol {{ source = "{model}" }}
pool local {{ devices_per_node = 1 }}
data rows: {kind} {{ path = "{kind}.jsonl", batch = 8, max_tokens = {limit}, overlong = drop }}
role actor: policy {{ model = smol, pool = local, optimizer {{ lr = 1e-5 }} }}
"""
PIPELINES = {
    "prompts": """role rollout: generator { model = smol, pool = local, max_new_tokens = 8 }
role judge: reward { rule = exact_match }
pipeline {
  samples = rollout.generate(rows, n = 4)
  actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
  rollout.sync(actor)
}""",
    "examples": "pipeline { actor.train(rows, loss = cross_entropy()) }",
}


def write(folder: Path, kind: str, model: str, rows: int) -> Path:
    """Prompts have a system and a user message, and examples three questions with their replies."""
    draw, words = random.Random(0), WORDS.split()

    def message(role: str, most: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(words, k=draw.randint(10, most)))}

    def row() -> dict[str, object]:
        if kind == "prompts":
            return {"prompt": [message("system", 20), message("user", 100)], "answer": str(draw.randrange(1000))}
        return {"messages": [each for _ in range(3) for each in (message("user", 50), message("assistant", 100))]}

    (folder / f"{kind}.jsonl").write_text("".join(f"{json.dumps(row())}\n" for _ in range(rows)))
    spec = folder / f"{kind}.dsl"
    spec.write_text(HEAD.format(model=model, kind=kind, limit=160 if kind == "prompts" else 512) + PIPELINES[kind])
    return spec


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--all", action="store_true", help="time `inspect --all`, which has no target")
    options = parser.parse_args()
    # An installed package has its bytecode, as the floor's libraries do.
    for package in ("dsl", "compiler", "runtime", "cli"):
        compileall.compile_dir(ROOT / package, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        for kind in PIPELINES:
            spec = write(Path(folder), kind, options.model, options.rows)
            commands = [
                [sys.executable, "-c", FLOOR, options.model, str(spec.with_suffix(".jsonl"))],
                [str(Path(sys.executable).with_name("distrl")), "inspect", str(spec), *["--all"] * options.all],
            ]
            rounds = [[measure(command) for command in commands] for _ in range(options.repeats)]
            for column, name in enumerate(("wall", "CPU")):
                floor, ours = (statistics.median(pair[side][column] for pair in rounds) for side in (0, 1))
                print(f"{kind}, {name}: inspect {ours:.1f} s, floor {floor:.1f} s, ratio {ours / floor:.2f}")


if __name__ == "__main__":
    main()
