"""The time and memory of the turn loop as more episodes are open at once, with an engine that costs nothing.

    python -m benchmarks.open_episodes

Each episode has four turns. None gets its first answer before all have begun, so all are open together.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from tests.runtime.episodes.scripted import rollouts_of, work_of
from tests.runtime.episodes.support import END, Stage, role_in

CODE = """
import threading
gates = {}

class Game:
    def reset(self, count):
        gates.setdefault(count, threading.Barrier(count)).wait()
    def step(self, reply):
        return "Go on. " * 20, 1, False
"""


def peak_of(process):
    return next(
        int(it.split()[1]) for it in Path(f"/proc/{process.pid}/status").read_text().splitlines() if "VmHWM" in it
    )


def measure(stage, count):
    role = role_in(stage.folder, CODE, cls="Game", max_turns=4)
    with closing(rollouts_of(role, stage.model, stage.spelt("Yes. " * 10 + END))) as rollouts:
        rollouts.wait_until_loaded()
        rollouts.start("warm", lambda: work_of([{"count": 2}] * 2))
        rollouts.collect("warm")
        both = [psutil.Process(), *psutil.Process().children()]
        for process in both:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        before, began = sum(map(peak_of, both)), time.perf_counter()
        rollouts.start("all", lambda: work_of([{"count": count}] * count))
        assert all(it.account["turns"] == 4 for it in rollouts.collect("all"))
        return (time.perf_counter() - began) / count, (sum(map(peak_of, both)) - before) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", type=int, nargs="+", default=[250, 500, 1000, 2000, 4000])
    with tempfile.TemporaryDirectory() as scratch:
        stage, first = Stage(Path(scratch), "qwen3"), None
        for count in parser.parse_args().counts:
            seconds, memory = measure(stage, count)
            first = first or (seconds, memory)
            ratios = f"{seconds / first[0]:.2f}x and {memory / first[1]:.2f}x the first count's"
            print(f"{count:,} open: {1000 * seconds:.1f} ms and {memory:.0f} KiB an episode, {ratios}", flush=True)


if __name__ == "__main__":
    main()
