"""What a rank runs: the real engine is made to say a script, and the real trainer then scores what it said."""

import asyncio

import torch

from distrl.runtime.batch import Batch
from distrl.runtime.episodes.protocol import Sampled, Start
from distrl.runtime.episodes.rows import episode_rows
from distrl.runtime.generation.protocol import Request, Sampling, generate
from distrl.runtime.roles.model import engine_rows
from tests.runtime.engine.jobs import start
from tests.runtime.generation.jobs import native


def play_and_score(policy_role, generator_role, model, stage, environments, script):
    """The episodes, their rows for the engine, and the trainer's log-probs of each."""
    with start(policy_role, model) as policy, start(generator_role, model, policy) as engine:
        generator, episodes = native(engine, Sampling(end_tokens=stage.chat.tokenizer.end_tokens)), []

        async def sample(episode, context, seed, most, stop):
            def draw(logits, draws):
                tokens = wanted[draws.drawn]
                return tokens, logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]

            wanted, generator._sampler.draw = torch.tensor(stage.spelt(next(turns))), draw
            (it,) = generate(generator, [Request(id=0, prompt=context, seeds=[seed], max_new_tokens=most)])
            return Sampled(request=0, tokens=it.tokens, log_probs=it.log_probs, versions=it.versions, is_cut=False)

        for role in environments:
            turns, first = (
                iter(script),
                Start(record={"prompt": "Where is Ann?"}, seed=1, group_seed=1, turn_tokens=400),
            )
            episodes.append(asyncio.run(stage.played(role, first, sample)))
        rows = engine_rows(episode_rows(Batch({}, rows=len(episodes)), [0] * len(episodes), episodes, None))
        return episodes, rows, policy.infer(rows)
