"""Writes and opens the report of a run with 2,000 steps and 100,000 samples. The target is to open in under 3 s.

python -m benchmarks.report

The floor of writing is to parse the run's lines and compress its samples. That of opening is the same browser loading
the same file without its script.
"""

import json
import math
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil

from distrl.compiler.driver import compile_spec
from distrl.compiler.plan.file import plan_to_json
from tests.cli.reporting.browser import chromium

SPEC = Path(__file__).parents[1] / "specs/sums.dsl"
STEPS, PROMPTS, GROUP, ROWS, HOLDOUT, VALIDATE_EVERY = 2000, 6, 8, 1500, 25, 50
HOPELESS = 7  # the row that no sample gets right
SCRIPT = "<script>alert(1)</script>"
REPEATS = 5
# Real prose, and far more of it than the compressor's window, so the completions compress as a model's would.
SENTENCES = [it for it in re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split())) if 40 < len(it) < 200]


def completion(rng):
    def paragraph(number):
        a, b = rng.randrange(999), rng.randrange(99)
        return f"Step {number}: {' '.join(rng.choices(SENTENCES, k=2))}\n\\[ {a} \\times {b} = {a * b} \\]"

    return "\n\n".join(map(paragraph, range(1, rng.randint(4, 11)))) + f"\n\n\\boxed{{{rng.randrange(9999)}}}"


def group(rng, step, role, data, row, number, size, skill):
    fixed = random.Random(f"{data} {row}")
    question = (
        f"A depot ships {fixed.randrange(999)} crates a day for {row + 2} days. {fixed.choice(SENTENCES)} How many?"
    )
    system = "Reason step by step, and put the final answer in \\boxed{}."
    chance = 0 if row == HOPELESS else 1 / (1 + math.exp(fixed.gauss(0, 1.5) - skill))
    rewards = [1.0 if rng.random() < chance else rng.choice((0.0, 0.1)) for _ in range(size)]
    for position, reward in enumerate(rewards):
        text = completion(rng) + SCRIPT * (row == HOPELESS)
        yield {
            "step": step,
            "role": role,
            "data": data,
            "id": row,
            "origin": f"{data}.jsonl, row {row + 1}",
            "sampler": f"generate {data}",
            "group": number,
            "sample": number * size + position,
            "prompt": [{"role": "system", "content": system}, {"role": "user", "content": question}],
            "completion": text,
            "reward": reward,
            "parts": {"correct": reward // 1, "format": float(reward > 0)},
            "extra": {"answer": str(row * 31)},
            "length": len(text) // 4,
            "truncated": len(text) > 2500,
            "advantage": reward - statistics.fmean(rewards) if role == "judge" else None,
        }


def metrics(rng, step, lines):
    def noisy(value):
        return value * rng.lognormvariate(0, 0.15)

    rewards, held = ([it["reward"] for it in lines if it["role"] == role] for role in ("judge", "accuracy"))
    return {
        "step": step,
        "seconds": noisy(20),
        "tokens": int(noisy(2e4)),
        "tokens_per_second": noisy(1000),
        "reward/mean": statistics.fmean(rewards),
        "reward/std": statistics.pstdev(rewards),
        "reward/min": min(rewards),
        "reward/max": max(rewards),
        "judge/format": min(1, noisy(0.8)),
        "rollout/response_length": noisy(300 + step / 10),
        "rollout/truncated": noisy(0.02),
        "rollout/entropy": noisy(math.exp(-step / 1500)),
        "rollout/temperature": 1 - step / 8000,
        "actor/loss": rng.gauss(0, 0.02),
        "actor/grad_norm": noisy(60 if step % 613 == 0 else 0.8),
        "actor/kl": noisy(step * 1e-5),
        "actor/no_signal": noisy(0.2),
        "actor/clip_fraction": noisy(0.002),
        "actor/lr": 2e-5 * min(1, step / 100),
        "actor/longest": int(noisy(700)),
        **{f"seconds/{call}": noisy(6) for call in ("rollout.generate", "judge.score", "actor.train")},
        **({"accuracy": statistics.fmean(held), "accuracy/response_length": noisy(400)} if held else {}),
    }


def write_run(folder, steps=STEPS, pace=1.0, overrides=()):
    rng = random.Random(pace)
    folder.mkdir(parents=True)
    plan = compile_spec(SPEC, (f"experiment.steps={STEPS}", *overrides)).plan
    (folder / "plan.json").write_text(plan_to_json(plan))
    with (folder / "samples.jsonl").open("w") as samples, (folder / "metrics.jsonl").open("w") as curves:
        for step in range(1, steps + 1):
            drawn = [("judge", "questions", (step * PROMPTS + it) % ROWS, it, GROUP) for it in range(PROMPTS)]
            if step % VALIDATE_EVERY == 0:
                drawn += [("accuracy", "holdout", it, it, 4) for it in range(HOLDOUT)]
            skill = 3 * (1 - math.exp(-pace * step / 800)) - 2
            lines = [line for it in drawn for line in group(rng, step, *it, skill)]
            samples.writelines(json.dumps(it) + "\n" for it in lines)
            curves.write(json.dumps(metrics(rng, step, lines)) + "\n")


def clocks():
    """The wall's, and the CPU time of this process and of all that it started, which a busy machine changes less."""
    own = psutil.Process()
    return np.array([time.perf_counter(), sum(sum(it.cpu_times()[:4]) for it in (own, *own.children(recursive=True)))])


def seconds(action, *arguments):
    start = clocks()
    action(*arguments)
    return clocks() - start


def show(name, times, floor=None):
    for at, clock in enumerate(("wall", "CPU")):
        ratio = "" if floor is None else f", floor {floor[at]:.2f} s, ratio {times[at] / floor[at]:.2f}"
        print(f"{name}, {clock}: {times[at]:.2f} s{ratio}")


def parse_and_compress(run):
    for name in ("metrics.jsonl", "samples.jsonl"):
        content = (run / name).read_bytes()
        for line in content.splitlines():
            json.loads(line)
        zlib.compress(content, 4)


def browse(browser, report, bare):
    """Seconds for each thing that a reader waits for."""

    def open_report():
        page.goto(report.as_uri(), wait_until="commit")
        page.locator(".latest span").first.wait_for()  # a chart has drawn

    def find_failing():
        page.get_by_role("tab", name="Prompts").click()
        page.get_by_role("cell", name=str(HOPELESS), exact=True).click()
        page.locator(".sample", has_text=SCRIPT).first.wait_for()

    def search():
        page.get_by_role("searchbox").fill(SCRIPT)
        page.get_by_text(f"{STEPS * PROMPTS // ROWS} of {STEPS * PROMPTS:,} groups").wait_for()

    with browser.new_page(viewport={"width": 1440, "height": 900}) as page:
        times = {"floor": seconds(page.goto, bare.as_uri())}
    with browser.new_page(viewport={"width": 1440, "height": 900}) as page:
        page.set_default_timeout(300_000)
        times["curves"] = seconds(open_report)
        times["open"] = times["curves"] + seconds(page.wait_for_load_state)
        times["find"] = seconds(find_failing)
        page.get_by_role("tab", name="Samples").click()
        return times | {"search": seconds(search)}


def main():
    with tempfile.TemporaryDirectory() as folder:
        run, report, bare = (Path(folder, name) for name in ("run", "report.html", "bare.html"))
        write_run(run)
        command = [Path(sys.executable).with_name("distrl"), "report", run, "--out", report]
        writing, floor = seconds(subprocess.check_call, command), seconds(parse_and_compress, run)
        with (run / "samples.jsonl").open() as lines:
            lengths = [len(json.loads(line)["completion"]) for line in lines]
        size = (run / "samples.jsonl").stat().st_size / 1e6
        print(f"{len(lengths):,} samples of {statistics.fmean(lengths):,.0f} characters, {size:.0f} MB")
        show("write", writing, floor)
        bare.write_bytes(re.sub(rb"<script>.*?</script>", b"", report.read_bytes(), count=1, flags=re.DOTALL))
        with chromium() as browser:
            rounds = [browse(browser, report, bare) for _ in range(REPEATS)]
    median = {name: np.median([it[name] for it in rounds], axis=0) for name in rounds[0]}
    show("show the first curves", median["curves"])
    show("open the whole file", median["open"], median["floor"])
    show("show a prompt that always fails", median["find"])
    show("search training's completions", median["search"])


if __name__ == "__main__":
    main()
