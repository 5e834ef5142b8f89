"""What the ranks run."""

from contextlib import closing
from dataclasses import replace

import torch
import torch.distributed as dist

from distrl.compiler.plan.roles import Generation, Training
from distrl.runtime.engine.transformers.engine import TransformersEngine
from distrl.runtime.errors import InputError
from distrl.runtime.generation.protocol import Request, Sampling, generate
from distrl.runtime.generation.transformers.generator import TransformersGenerator
from distrl.runtime.weights.layouts import layout_of, sync_dtype
from distrl.runtime.weights.transport import Channel, Link
from tests.runtime.engine.jobs import OPTIMIZER, STEPS, Record, accumulate, infer_all, step
from tests.support import ranks
from tests.support.engines import make_role

PROMPTS = [[5, 9, 33], list(range(20, 37)), [7], list(range(60, 51, -1)), [40, 41, 42]]
NEW_TOKENS = 6
ENDS = frozenset(range(0, 101, 9))  # so that rows end at different steps


def trained_role(model, kind="policy", dp=1, sharded=False, lora=None, recompute="none", **fields):
    training = Training(optimizer=OPTIMIZER, distributed_optimizer=sharded, lora=lora, recompute=recompute)
    return make_role(model, kind, dp=dp, training=training, **fields)


def start(role, model, shared=None):
    return closing(TransformersEngine(role, model, 0, ranks.device(), shared))


def generator_of(policy, cache_tokens=4096, ends=ENDS):
    """It uses the policy's tensors where those are whole, and else gets them by a sync."""
    generation = Generation(max_new_tokens=NEW_TOKENS, cache_tokens=cache_tokens, lora=policy.role.lora)
    role = replace(policy.role, kind="generator", training=None, generation=generation)
    engine = TransformersEngine(role, policy.model, 0, policy.device, None if policy.role.shards_weights else policy)
    generator = TransformersGenerator(engine, Sampling(end_tokens=ends), str, cache_tokens)
    if policy.role.shards_weights:
        layouts = (layout_of(policy.model, each) for each in (policy.role, role))
        link = Link(Channel.within_world(policy.device), *layouts, sync_dtype(policy.model, role))
        link.transfer(policy.changing_weights(), generator.weights())
    return generator


def requests(temperature=0.0, seeds=(1, 2), prompts=PROMPTS):
    return [
        Request(id=number, prompt=prompt, seeds=seeds, max_new_tokens=NEW_TOKENS, temperature=temperature)
        for number, prompt in enumerate(prompts)
    ]


def whole_life(role, model, rows, checkpoint, entropy=True):
    """Trains, saves and samples. It also gives the short cuts that the start-up checks allowed."""
    with start(role, model) as engine:
        before = infer_all(engine, rows)
        norms = [step(engine, rows, entropy) for _ in range(STEPS)]
        record = Record(before, norms, infer_all(engine, rows))
        engine.save(checkpoint, seed=0)
        if role.kind != "policy":
            return record, None, None
        generator = generator_of(engine)
        caching = getattr(generator.decoding, "caching", None)
        ways = engine.packs, engine.network.tail, caching.name if caching else "PAGED"
        return record, generate(generator, requests()), ways


def resume_step_and_save(role, model, rows, source, target):
    with start(role, model) as engine:
        if source:
            engine.load(source)
        step(engine, rows)
        engine.save(target, seed=0)
        return infer_all(engine, rows)


def infer(role, model, rows):
    with start(role, model) as engine:
        return infer_all(engine, rows)


def weights(role, model):
    with start(role, model) as engine:
        return [(slice_, tensor.clone()) for slice_, tensor in engine.changing_weights()]


def lopsided_norm(role, model, rows, own_head=False):
    """The last rank has every row, and the loss asks for a second temperature."""
    with start(role, model) as engine:
        if own_head:
            engine.network.tail = None
        own = rows if dist.get_rank() == dist.get_world_size() - 1 else []
        engine.accumulate(own, lambda outputs: (outputs.scores.sum() + outputs.scores_at(2.0).sum()) / 50)
        return engine.gradient_norm()


def samples(role, model, cache_tokens, caching=None, interrupt=False):
    with start(role, model) as engine:
        generator = generator_of(engine, cache_tokens)
        if caching:
            generator.decoding.caching = caching
        for request in requests(temperature=0.9, seeds=(1, 2, 3)):
            generator.submit(request)
        early = generator.step() + generator.step()
        if interrupt:
            generator.sleep()
            generator.weights_changed(1)
        return sorted(early + generate(generator, []), key=lambda each: (each.request, each.index))


def parked_life(role, model, rows):
    """Each step ends by parking."""
    with start(role, model) as engine:
        before = infer_all(engine, rows)
        record = Record(before, [step(engine, rows, True) for _ in range(STEPS)], infer_all(engine, rows))
        return record, generate(generator_of(engine), requests()), engine.packs


def one_update(role, model, rows):
    with start(role, model) as engine:
        before = infer_all(engine, rows)
        accumulate(engine, rows)
        engine.apply(norm := engine.gradient_norm(), role.training.optimizer.lr)
        return before, norm, infer_all(engine, rows)


def failure(role, model, rows=()):
    try:
        with start(role, model) as engine, torch.no_grad():
            engine.infer(rows)
    except InputError as error:
        return str(error)
    return None
