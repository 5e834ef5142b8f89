"""Rewards that remember. A completion that is a path fails once, in the way that the path's name says."""

import asyncio
import os
import time
from collections import Counter
from functools import partial
from pathlib import Path


class Novelty:
    """Its score tells how often the completion came before, and how many calls did."""

    def __init__(self, scale=100):
        self.scale, self.seen = scale, Counter()

    def __call__(self, completion):
        score = self.scale * self.seen[completion] + self.seen.total()
        self.seen[completion] += 1
        if completion.startswith("/") and not (path := Path(completion)).exists():
            path.mkdir()
            if path.name == "kill":
                os.kill(os.getpid(), 9)
            if path.name == "hang":
                time.sleep(60)
            raise ConnectionError
        return 1 / 0 if completion == "raise" else score

    def many(self, completions):
        return [self(completion) for completion in completions]

    async def later(self, completion):
        await asyncio.sleep(0.02 if completion == "a" else 0)
        return self(completion)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


instance = Novelty()
batched = partial(Novelty().many)
later = Novelty().later


class Unsavable(Novelty):
    def state_dict(self):
        return {"itself": self}


class SavesOnly:
    def __call__(self, completion):
        return 0

    def state_dict(self):
        return {}
