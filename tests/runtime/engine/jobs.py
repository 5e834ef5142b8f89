"""What the ranks run. It does not import transformers' models, which every rank would then pay for."""

from contextlib import closing
from dataclasses import dataclass

import torch
import torch.distributed as dist

from distrl.compiler.plan.roles import Optimizer
from distrl.runtime.engine.megatron.checkpoint import load_checkpoint, save_checkpoint
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.sequences import Row
from tests.support import ranks

# A large `eps` keeps an update proportional to its gradient, so that a gradient of the wrong size shows.
OPTIMIZER = Optimizer(lr=0.05, eps=1e-2, weight_decay=0.1, clip=0.5)
TEMPERATURE = 0.8
STEPS = 2


@dataclass
class Record:
    before: torch.Tensor
    norms: list[float]
    after: torch.Tensor


def make_rows(groups=(3, 1, 3), vocab=101, seed=0):
    """Rows of mixed length, in groups with a shared prefix and often more in common, with gaps between targets."""
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for group, size in enumerate(groups):
        prefix = torch.randint(vocab, (2 + 4 * group,), generator=generator)
        for _ in range(size):
            length = 1 + 7 * len(rows) % 23
            tokens = torch.cat([prefix, torch.randint(vocab, (length,), generator=generator)])
            if rows and rows[-1].group == group:
                alike = min(len(prefix) + len(rows) - 1, len(tokens), len(rows[-1].tokens))
                tokens[:alike] = rows[-1].tokens[:alike]
            targets = torch.rand(len(tokens), generator=generator) < 0.8
            targets[: len(prefix)], targets[len(prefix)] = False, True
            rows.append(Row(tokens, targets, group, len(prefix)))
    return rows


def row_loss(scores, entropy):
    """Not a sum over tokens, so it is right only on whole rows."""
    loss = (scores.mean() - 1).square() / 20 - scores.sum() / 50
    return loss if entropy is None else loss - entropy.sum() / 30


def own_rows(engine, rows):
    return rows[engine.dp_rank :: engine.role.parallel.dp]


def infer_all(engine, rows):
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, (engine.dp_rank, engine.infer(own_rows(engine, rows), TEMPERATURE)))
    outputs = sorted((share for share in shares if share[1] is not None), key=lambda share: share[0])
    dp = engine.role.parallel.dp
    assert [replica for replica, _ in outputs] == list(range(dp))
    return torch.cat([outputs[index % dp][1][index // dp] for index in range(len(rows))])


def accumulate(engine, rows, entropy=False, scale=1.0):
    own = own_rows(engine, rows)

    def loss(outputs):
        counts = [int(own[index].targets.sum()) for index in outputs.rows]
        entropies = outputs.entropy.split(counts) if entropy else [None] * len(counts)
        return scale * sum(map(row_loss, outputs.scores.split(counts), entropies))

    engine.accumulate(own, loss, TEMPERATURE, entropy)


def step(engine, rows, entropy=False):
    accumulate(engine, rows, entropy)
    norm = engine.gradient_norm()
    assert engine.apply(norm, OPTIMIZER.lr)
    engine.park()
    return norm


def start(role, model, shared=None):
    return closing(Engine(role, model, 0, ranks.device(), shared))


def train(role, model, rows, entropy=False):
    with start(role, model) as engine:
        before = infer_all(engine, rows)
        norms = [step(engine, rows, entropy) for _ in range(STEPS)]
        return Record(before, norms, infer_all(engine, rows))


def train_in_turns(roles, model, rows):
    """Roles with different layouts, alive in the same processes at once."""
    engines = [Engine(role, model, 0, ranks.device()) for role in roles]
    before = [infer_all(engine, rows) for engine in engines]
    norms = [[step(engine, rows) for engine in engines] for _ in range(STEPS)]
    records = [Record(before[n], [each[n] for each in norms], infer_all(e, rows)) for n, e in enumerate(engines)]
    for engine in engines:
        engine.close()
    return records


def infer(role, model, rows, temperature=1.0):
    with start(role, model) as engine:
        return engine.infer(rows, temperature)


def resume_step_and_save(role, model, rows, source, target):
    with start(role, model) as engine:
        if source:
            load_checkpoint(engine, source)
        step(engine, rows)
        save_checkpoint(engine, target, seed=0)
        return infer_all(engine, rows)


def loads(role, model, rows):
    with start(role, model) as engine:
        engine.count_experts()
        accumulate(engine, rows)
        return engine.expert_loads().cpu()
