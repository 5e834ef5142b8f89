from collections import Counter
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from distrl.compiler.plan.roles import Lora
from distrl.runtime.engine.megatron.holding import changing_weights
from distrl.runtime.errors import RunError
from distrl.runtime.sequences import Row
from distrl.runtime.weights.routes import route
from distrl.runtime.weights.table import coordinate_of, shards_of
from distrl.runtime.weights.transport import Channel, Link
from distrl.runtime.workers.rendezvous import host_store, reach_store
from tests.runtime.generation.jobs import sample_one
from tests.runtime.weights import support
from tests.runtime.weights.support import (
    TOKENS,
    assert_close,
    assert_differ,
    build,
    layouts,
    restore,
    run,
    snapshot,
    sync_colocated,
    train,
    trainer_role,
)
from tests.support.engines import make_role, tiny_model
from tests.support.ranks import run_ranks

LORA = Lora(rank=2, alpha=6)
BUCKET_BYTES = 3000


def sample(generator):
    """One completion, as its whole row and its log-probs."""
    return sample_one(generator, TOKENS[0, :6], 6)


def rescore(trainer, tokens):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, trainer.infer([Row(tokens, torch.arange(len(tokens)) >= 6)]))
    return next(each for each in everyone if each)[0]


def other_seed(role):
    """With it, a tensor that is not sent shows. Beneath adapters, though, both sides must draw the same weights."""
    return 0 if role.lora else 1


def colocated(role, generator_role, model):
    trainer, generator = build(role, model), build(generator_role, model, other_seed(role))
    train(trainer, 2)
    before = sample(generator)
    held = sync_colocated(trainer, generator, hold=True, bucket_bytes=BUCKET_BYTES)
    assert torch.equal(sample(generator)[1], before[1])
    restore(generator, held)
    tokens, log_probs = sample(generator)
    pairs = [(log_probs, rescore(trainer, tokens))]
    train(trainer, 1)
    sync_colocated(trainer, generator, bucket_bytes=BUCKET_BYTES)
    tokens, log_probs = sample(generator)
    return [*pairs, (log_probs, rescore(trainer, tokens))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "trainer", "generator"),
    [
        ("llama", {"pp": 2, "dp": 2, "distributed": True}, {"tp": 4}),
        ("qwen2", {"tp": 4, "lora": LORA}, {"tp": 2, "dp": 2}),
        ("mixtral", {"dp": 2, "ep": 2}, {"tp": 2, "expert_tp": 2}),
        ("gpt2", {"tp": 2, "lora": LORA}, {"dp": 2}),
    ],
)
def test_a_colocated_generator_samples_with_the_trainers_log_probs(family, trainer, generator):
    model = tiny_model(family, layers=2)
    policy = trainer_role(model, **trainer)
    results = run(policy, colocated, support.generator_role(model, policy, **generator), model)
    for first, second in results:
        assert_close(*first)
        assert_close(*second)
        assert_differ(first[0], second[0])


def two_worlds(trainer_role, generator_role, model, port, folder):
    """Cuts the pool's world in two, as two sets of processes are."""
    rank, size = dist.get_rank(), dist.get_world_size()
    senders = trainer_role.parallel.world
    sending = rank < senders
    role = trainer_role if sending else generator_role
    mail = dist.FileStore(f"{folder}/mail")
    dist.barrier()
    dist.destroy_process_group()
    own = {"rank": rank if sending else rank - senders, "world_size": senders if sending else size - senders}
    dist.init_process_group("gloo", init_method=f"file://{folder}/{sending}", **own)
    engine = build(role, model, seed=0 if sending else other_seed(role))
    store, patience = reach_store("127.0.0.1", port), timedelta(seconds=60)
    channel = Channel.between_worlds(store, folder, sending, senders, size - senders, engine.device, patience)
    link = Link(channel, *layouts(model, trainer_role, generator_role), torch.float32, BUCKET_BYTES)
    results = []
    for turn in range(2):
        if sending:
            train(engine, 1)
            link.transfer(changing_weights(engine), [])
            results.append(rescore(engine, torch.tensor(list(mail.get(str(turn))))))
            continue
        link.transfer([], sink := snapshot(engine) if turn else changing_weights(engine))
        restore(engine, sink)
        tokens, log_probs = sample(engine)
        mail.set(str(turn), bytes(tokens.tolist()))
        results.append(log_probs)
    return results


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the pool gives out GPUs by the ranks of one world")
@pytest.mark.parametrize(
    ("family", "trainer", "generator"),
    [("qwen3", {"pp": 2, "lora": LORA}, {"tp": 2}), ("qwen3_moe", {}, {"dp": 3})],
)
def test_a_link_joins_two_worlds_and_is_reused(tmp_path, family, trainer, generator):
    model = tiny_model(family, layers=2)
    policy = trainer_role(model, **trainer)
    roles = policy, support.generator_role(model, policy, **generator)
    store = host_store("127.0.0.1")
    world = sum(role.parallel.world for role in roles)
    expected, *others = run_ranks(world, two_worlds, *roles, model, store.port, str(tmp_path))
    assert_differ(*expected)
    for results in others:
        assert_close(results, expected)


def test_routes_are_bounded_complete_and_spread_over_replicas():
    model = tiny_model("mixtral", layers=4)
    trainer = make_role(model, dp=2, tp=2, pp=2, vpp=2, ep=2)
    generator = make_role(model, "generator", dp=2, tp=4, expert_tp=4)
    sent = [route(*layouts(model, trainer, generator), sender=rank, receiver=None, limit=500) for rank in range(8)]
    received = [route(*layouts(model, trainer, generator), sender=None, receiver=rank, limit=500) for rank in range(8)]
    assert Counter(bucket for each in sent for bucket in each) == Counter(
        bucket for each in received for bucket in each
    )
    assert max(bucket.count for each in sent for bucket in each) <= 500
    for rank, buckets in enumerate(received):
        shards = shards_of(model.architecture, generator, generator.parts[0], coordinate_of(generator.parallel, rank))
        assert sum(bucket.count for bucket in buckets) == sum(shard.slice.count for shard in shards)
    loads = [sum(bucket.count for bucket in buckets) for buckets in sent]
    assert max(loads) < 1.3 * min(loads)


@pytest.mark.parametrize("ranks", [[(0,)], [(0,), (1,)]], ids=["half of it", "all of it"])
def test_a_sync_that_would_miss_a_tensor_is_an_error(ranks):
    model = tiny_model(layers=1)
    source, sink = layouts(model, make_role(model, tp=2), make_role(model, "generator"))
    for alike in ranks:
        source[alike] = [each for each in source[alike] if "v_proj" not in each.name]
    with pytest.raises(RunError, match=r"would miss `model.layers.0.self_attn.v_proj.weight`"):
        route(source, sink, sender=None, receiver=0, limit=500)


def test_only_adapters_are_sent():
    model = tiny_model(layers=2)
    policy = trainer_role(model, lora=LORA, pp=2)
    buckets = route(*layouts(model, policy, support.generator_role(model, policy)), sender=None, receiver=0, limit=500)
    # The inputs and outputs of QKV, the attention's output, gate and up, and down.
    assert sum(bucket.count for bucket in buckets) == 2 * LORA.rank * (32 + 64 + 32 + 32 + 32 + 96 + 48 + 32)


def test_equal_layouts_in_the_same_processes_send_nothing():
    model = tiny_model()
    roles = make_role(model, dp=2, tp=2), make_role(model, "generator", dp=2, tp=2)
    buckets = route(*layouts(model, *roles), sender=3, receiver=3, limit=10**6)
    assert {(bucket.sender, bucket.receiver) for bucket in buckets} == {(3, 3)}
