"""Models that transformers itself builds and saves, and the few engine calls that these tests need."""

from dataclasses import replace

import torch
import torch.distributed as dist

from distrl.compiler.families.registry import architecture_for
from distrl.compiler.plan.roles import Generation, Optimizer, Training
from distrl.runtime.engine.megatron.checkpoint import save_checkpoint
from distrl.runtime.engine.megatron.holding import changing_weights
from distrl.runtime.sequences import Row
from distrl.runtime.weights.checkpoint import load_views, save_views
from distrl.runtime.weights.layouts import layout_of
from distrl.runtime.weights.slices import DTYPES, copy_views
from distrl.runtime.weights.transport import Channel, Link
from tests.support import ranks
from tests.support.engines import make_role, tiny_model

TOKENS = torch.randint(101, (4, 12), generator=torch.Generator().manual_seed(0))
TOKENS[0, 3] = 100  # beside the rows that pad the vocabulary


def pretrained(folder, family, labels=0, max_shard_size="1GB", **settings):
    """The plan's model, and transformers' own. Norms and biases are random too, so none can be mistaken for another."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

    model = tiny_model(family, source=str(folder), layers=settings.pop("layers", 2))
    shape = model.shape
    sizes = {"hidden_size": 32, "num_hidden_layers": shape.layers, "num_attention_heads": 4, "vocab_size": 101}
    sizes |= {"max_position_embeddings": 64, "tie_word_embeddings": shape.tied, "bos_token_id": 1, "eos_token_id": 2}
    if family == "gpt2":
        sizes["n_inner"] = 48
    else:
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    if shape.experts:
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    config = AutoConfig.for_model(family, **sizes | settings, num_labels=labels or 2)
    theirs = (AutoModelForSequenceClassification if labels else AutoModelForCausalLM).from_config(config).eval()
    generator = torch.Generator().manual_seed(1)
    for parameter in theirs.parameters():
        parameter.data += 0.15 * torch.randn(parameter.shape, generator=generator)
    theirs.save_pretrained(folder, max_shard_size=max_shard_size)
    return model, theirs


@torch.no_grad()
def their_scores(theirs):
    """Log-probs, or a classifier's value before each token."""
    if hasattr(theirs, "score"):
        return theirs.score(theirs.base_model(TOKENS).last_hidden_state)[:, :-1, 0]
    return theirs(TOKENS).logits.float().log_softmax(-1)[:, :-1].gather(-1, TOKENS[:, 1:, None])[..., 0]


def trainer_role(model, kind="policy", *, lora=None, distributed=False, offload=(), lr=1e-2, **layout):
    # A large epsilon keeps Adam from magnifying the rounding that differs between layouts.
    optimizer = Optimizer(lr=lr, eps=1e-4, weight_decay=0.1)
    training = Training(optimizer=optimizer, lora=lora, distributed_optimizer=distributed, offload=offload)
    return make_role(model, kind, training=training, **layout)


def generator_role(model, policy, **layout):
    generation = Generation(max_new_tokens=8, cache_tokens=4096, lora=policy.lora, policy_dtype=policy.dtype)
    return make_role(model, "generator", generation=generation, **layout)


def run(role, function, *args):
    return ranks.run_ranks(role.parallel.world, function, role, *args)


def build(role, model, seed=0):
    from distrl.runtime.engine.megatron.engine import Engine

    return Engine(role, model, seed, ranks.device())


def scores(engine):
    """The scores of all the rows, on every rank."""
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, engine.infer(_rows(TOKENS)))
    return torch.stack(next(each for each in everyone if each is not None))


def train(engine, steps):
    for _ in range(steps):
        rows = _rows(TOKENS[engine.dp_rank :: engine.role.parallel.dp])
        engine.accumulate(rows, lambda outputs: -outputs.scores.sum() / TOKENS.numel())
        engine.apply(engine.gradient_norm(), engine.role.training.optimizer.lr)


def layouts(model, *roles):
    return [layout_of(model, role) for role in roles]


def snapshot(engine):
    return [(slice_, tensor.to("cpu", copy=True)) for slice_, tensor in changing_weights(engine)]


def restore(engine, held):
    copy_views(held, changing_weights(engine))


def sync_colocated(trainer, generator, hold=False, **options):
    """With `hold`, the weights go into a snapshot and not the model."""
    sink = snapshot(generator) if hold else changing_weights(generator)
    ends = layouts(trainer.model, trainer.role, generator.role)
    link = Link(Channel.within_world(generator.device), *ends, DTYPES[generator.role.dtype], **options)
    link.transfer(changing_weights(trainer), sink)
    return sink


def save_weights(engine, folder, held=None):
    save_views(folder, held or changing_weights(engine), engine.model.shape, seed=0)


def load_snapshot(engine, folder):
    load_views(folder, held := snapshot(engine), engine.model, engine.role)
    return held


def train_and_save(role, model, folder):
    engine = build(role, model, seed=3)
    before = scores(engine)
    train(engine, 2)
    save_checkpoint(engine, folder, seed=3)
    return before, scores(engine)


def fresh_scores(role, model, seed=0):
    return scores(build(role, model, seed))


def outcome(role, function, *args):
    """The message of the `RunError` that this rank meets."""
    from distrl.runtime.errors import RunError

    try:
        function(role, *args)
    except RunError as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def reshaped(model, **changes):
    return replace(model, architecture=architecture_for(replace(model.shape, **changes)))


def assert_close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def assert_differ(ours, theirs):
    assert (ours - theirs).abs().max() > 1e-2


def _rows(tokens):
    return [Row(row, torch.arange(len(row)) > 0) for row in tokens]
