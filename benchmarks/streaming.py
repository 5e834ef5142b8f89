"""Streaming against `lag = 0` and against the ideal schedule, where a few slow tool calls hold up each batch.

    python -m benchmarks.streaming

A tiny model plays 8 x 4 episodes of three turns of a fixed length. After each turn its environment sleeps for a
log-normal time (median 0.1 s, at most 10 s), seeded by row and turn. With T the seconds to train and sync and M a
batch's slowest episode, the ideal run is done[t] = max(done[t-1], done[t-1-L] + M[t]) + T.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.session import Session
from tests.support.chat_task import save_chat_model
from tests.support.runs import lines_of, plan_of

CODE = """
import math, random, time, zlib

class Slow:
    def __init__(self, sigma):
        self.sigma, self.slept = sigma, 0.0
    def reset(self, row: int):
        self.row = row
    def step(self, reply, seed):
        seconds = min(10, 0.1 * math.exp(self.sigma * random.Random(seed).gauss()))
        time.sleep(seconds)
        self.slept += seconds
        return "Go on.", zlib.crc32(reply.encode()) % 2, False

def slept(environments):
    return [it.slept for it in environments]
"""
SPEC = """
param lag = 0
experiment waits { steps = 1, log { samples = all }, checkpoint { final = false } }
model tiny { source = "model" }
pool main { device = cpu, devices_per_node = 2 }
data rows: prompts { path = "rows.jsonl", batch = 8, max_tokens = 200 }
role actor: policy { model = tiny, pool = main[0:1], optimizer { lr = 1e-5 } }
role rollout: generator { model = tiny, pool = main[1:2], min_new_tokens = 7, max_new_tokens = 8 }
role slow: environment { class = "slow.py:Slow", max_turns = 3, max_tokens = 400, args { sigma = 0 } }
role clock: reward { function = "slow.py:slept" }
pipeline {
  samples = rollout.generate(rows, n = 4, environment = slow)
  report(slept = clock.score(samples))
  actor.train(samples, loss = ppo_clip(grpo(slow.score(samples))))
  rollout.sync(actor, lag = lag, stream = lag > 0)
}
"""


class Clock(Observer):
    def started(self, first, last):
        self.times = [time.monotonic()]

    def stepped(self, metrics):
        self.times.append(time.monotonic())


def ideal(slowest, training, lag):
    done = [0.0]
    for step, (episode, own) in enumerate(zip(slowest, training, strict=True), 1):
        done.append(max(done[-1], done[max(0, step - 1 - lag)] + episode) + own)
    return done[-1]


def measure(session, folder, sigma, lag, steps):
    settings = f"lag={lag}", f"slow.args.sigma={sigma}", f"waits.steps={steps}"
    text = SPEC.replace("lag > 0", str(lag > 0).lower())
    session.run(plan_of(folder / "spec.dsl", *settings, text=text), out := folder / f"{sigma}-{lag}", clock := Clock())
    lines, slowest = lines_of(out), defaultdict(float)
    for sample in lines_of(out, "samples.jsonl"):
        if sample["role"] == "clock":
            slowest[sample["step"]] = max(slowest[sample["step"]], sample["reward"])
    assert all(it["slow/turns"] == 3 and it["rollout/response_length"] == 24 for it in lines)
    training = [it["seconds/actor.train"] + it["seconds/rollout.sync"] for it in lines]
    seconds, best = clock.times[-1] - clock.times[0], ideal(list(slowest.values()), training, lag)
    ages = (
        f"; age {fmean(it['rollout/age'] for it in lines):.1f}, at most {max(it['rollout/oldest'] for it in lines)}"
        if lag
        else ""
    )
    sizes = f"T = {fmean(training):.2f} s, mean M = {fmean(slowest.values()):.2f} s"
    print(
        f"sigma {sigma}, L = {lag}: {seconds / steps:.2f} s a step, {seconds / best:.2f}x the ideal; {sizes}{ages}",
        flush=True,
    )
    return seconds / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--sigmas", type=float, nargs="+", default=[1.5, 0])
    parser.add_argument("--lags", type=int, nargs="+", default=[0, 4])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Session(Path(scratch, "logs")) as session:
        folder = Path(scratch)
        save_chat_model(folder / "model", "qwen3", end_logit=30)
        rows = [{"prompt": [{"role": "user", "content": f"Task {row}."}], "row": row} for row in range(800)]
        (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        (folder / "slow.py").write_text(CODE)
        for sigma in options.sigmas:
            seconds = {lag: measure(session, folder, sigma, lag, options.steps) for lag in options.lags}
            for lag in filter(None, options.lags) if 0 in seconds else ():
                print(f"sigma {sigma}: L = {lag} is {seconds[0] / seconds[lag]:.2f}x as fast as lag = 0", flush=True)


if __name__ == "__main__":
    main()
