"""Times training, decoding and parking for the report. It asserts that both sides did the same work, and no time."""

import time
from contextlib import closing

import pytest
import torch

from distrl.compiler.families.registry import config_for
from distrl.compiler.plan.roles import Generation, Optimizer, Training
from distrl.runtime.generation.protocol import Request, generate
from distrl.runtime.rehearsal.full_size import Simulator
from distrl.runtime.sequences import Row
from distrl.runtime.weights.slices import DTYPES
from tests.gpu.device import HALF, POOL, kernels, on_gpu
from tests.gpu.sizes import DENSE, LENGTH, NEW_TOKENS, ROWS, SHAPE
from tests.runtime.engine.jobs import start
from tests.runtime.generation.jobs import native
from tests.support import ranks
from tests.support.engines import make_role, tiny_model
from tests.support.runs import SPECS, plan_of

pytestmark = pytest.mark.slow
BATCH, PROMPT = 2, LENGTH // 8
SPEC = f"""
experiment speed {{ steps = 1 }}
model m {{ {DENSE}, dtype = {HALF}, tokenizer = "unread/unread" }}
pool main {{ device = cpu }}
data noise: random {{ batch = {BATCH}, max_tokens = {LENGTH} }}
data questions: prompts {{ path = "data/sums.jsonl", batch = {ROWS}, max_tokens = {PROMPT} }}
role actor: policy {{ model = m, pool = main, micro_batch = {BATCH}, optimizer {{ lr = 1e-6 }} }}
role rollout: generator {{ model = m, pool = main, max_new_tokens = {NEW_TOKENS} }}
role judge: reward {{ function = "rewards.py:brevity" }}
pipeline {{
  actor.train(noise, loss = cross_entropy())
  rollout.sync(actor)
  report(score = judge.score(rollout.generate(questions)))
}}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    import transformers

    model = tiny_model("qwen2", str(tmp_path_factory.mktemp("model")), tied=True, **SHAPE)
    config = transformers.AutoConfig.for_model(**config_for(model.shape))
    transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[HALF]).save_pretrained(model.source)
    return model


@pytest.fixture(scope="module")
def rooflines():
    with closing(Simulator(1)) as simulator:
        roles = simulator.run(plan_of(SPECS / "speed.dsl", POOL, text=SPEC))
    return roles["actor"].passes["train"].roofline_seconds, roles["rollout"].passes["decode"].roofline_seconds


def timed(work, repeats):
    """The least seconds, after a first run that builds kernels and graphs; and the last result."""
    seconds = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        began, result = time.perf_counter(), work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return min(seconds[1:]), result


def peer_of(model):
    """`from_pretrained` would build it of meta tensors, which the simulated GPU takes for its own."""
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoModelForCausalLM

    peer = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model.source), dtype=DTYPES[HALF])
    peer.load_state_dict(load_file(f"{model.source}/model.safetensors"), strict=False)  # the head is tied
    return peer.to(ranks.device())


def training(model):
    tokens = torch.randint(model.shape.vocab, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    settings = {"training": Training(optimizer=Optimizer(lr=1e-6)), "park": ("weights", "optimizer")}
    rows, losses = [Row(each, torch.arange(LENGTH) > 0) for each in tokens], []

    def loss(outputs):
        losses.append(-outputs.scores.detach().mean())
        return -outputs.scores.mean()

    with start(
        make_role(model, dtype=HALF, kernels=kernels(model, HALF), micro_batch=BATCH, **settings), model
    ) as engine:
        ours, _ = timed(lambda: engine.accumulate(rows, loss), 3)

        def trip():
            engine.masters()
            engine.wake(to_write=True)
            engine.park()

        parking, _ = timed(trip, 2)
        parked = 2 * 14 * sum(each.numel() for each in engine.parameters()) / parking
    peer, tokens = peer_of(model).train(), tokens.to(ranks.device())

    def peer_pass():
        (loss := peer(tokens, labels=tokens, use_cache=False).loss).backward()
        return loss.detach()

    theirs, their_loss = timed(peer_pass, 3)
    return ours, theirs, float(losses[-1]), float(their_loss), parked


def decoding(model):
    prompts = torch.randint(model.shape.vocab, (ROWS, PROMPT), generator=torch.Generator().manual_seed(0))
    generation = Generation(max_new_tokens=NEW_TOKENS, cache_tokens=ROWS * (PROMPT + NEW_TOKENS + 32))
    requests = [Request(id=n, prompt=it, seeds=[n], max_new_tokens=NEW_TOKENS) for n, it in enumerate(prompts.tolist())]
    with start(
        make_role(model, "generator", dtype=HALF, kernels=kernels(model, HALF), generation=generation), model
    ) as engine:
        generator = native(engine)
        # New weights, so that no prompt is found in the cache.
        ours, completions = timed(lambda: generator.weights_changed(0) or generate(generator, requests), 1)
    peer, prompts = peer_of(model), prompts.to(ranks.device())
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}
    theirs, whole = timed(lambda: peer.generate(prompts, attention_mask=torch.ones_like(prompts), **settings), 1)
    return ours, theirs, sum(len(each.tokens) for each in completions), whole.numel() - prompts.numel()


def test_training(model, rooflines, figure):
    ours, theirs, loss, their_loss, parked = on_gpu(training, model)
    figure(f"a forward and backward pass of {BATCH} x {LENGTH} tokens: {compared(ours, theirs, rooflines[0])}")
    figure(f"parking and waking: {parked / 1e9:.1f} GB/s")
    assert loss == pytest.approx(their_loss, rel=0.01)


def test_decoding(model, rooflines, figure):
    ours, theirs, tokens, their_tokens = on_gpu(decoding, model)
    figure(f"a decoding step of {ROWS} rows: {compared(ours / NEW_TOKENS, theirs / NEW_TOKENS, rooflines[1])}")
    assert tokens == their_tokens == ROWS * NEW_TOKENS


def compared(ours, theirs, roofline):
    return f"{ours * 1e3:.2f} ms, {theirs / ours:.2f}x transformers' speed, {ours / roofline:.2f}x the roofline's time"
