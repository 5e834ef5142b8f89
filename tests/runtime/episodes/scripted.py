"""An engine without a model, for the rest of a generator to be tried and timed by itself."""

from distrl.compiler.plan.placement import Parallel
from distrl.runtime.episodes.protocol import Setup, Start
from distrl.runtime.episodes.replica import Replica
from distrl.runtime.episodes.rollouts import Rollouts, Work
from distrl.runtime.generation.protocol import Completion, Request


class Parrot:
    """It answers every request with the same tokens, in one step."""

    def __init__(self, tokens):
        self.tokens, self.version, self.waiting, self.asked = tokens, 0, [], 0

    def submit(self, request):
        self.waiting.append(request)
        self.asked += 1

    def busy(self):
        return bool(self.waiting)

    def step(self):
        served, self.waiting, size = self.waiting, [], len(self.tokens)
        drawn = {"tokens": self.tokens, "log_probs": [-1.0] * size, "versions": [self.version] * size}
        return [Completion(request=it.id, index=0, finish_reason="stop", **drawn) for it in served]

    def weights_changed(self, version, keep_cache=False):
        self.version = version


def rollouts_of(role, model, tokens):
    rollouts = Rollouts(Replica(Parallel(), 0, is_native=True))
    rollouts.generator = Parrot(tokens)
    rollouts.add_environment("game", Setup(role, model, []), role.concurrency)
    return rollouts


def work_of(records, priority=0):
    starts = [
        Start(record={"prompt": "Go."} | it, seed=row, group_seed=0, turn_tokens=99) for row, it in enumerate(records)
    ]
    sampling = Request(id=0, prompt=[], seeds=[0], max_new_tokens=99, priority=priority)
    return Work([sampling] * len(starts), "game", [(it, f"row {row}") for row, it in enumerate(starts)])
