"""The passes of a generation call that ask the most of a device. The scheduler skips those in between."""

from math import ceil

import torch

from distrl.compiler.plan.calls import Generate
from distrl.compiler.plan.paging import ASSUMED_ROWS
from distrl.runtime.generation.native.generator import NativeGenerator
from distrl.runtime.generation.native.scheduler import Copies, Drawn
from distrl.runtime.generation.native.sequence import Sequence
from distrl.runtime.generation.protocol import Request
from distrl.runtime.rehearsal.device.dispatch import SimulatedGpu
from distrl.runtime.rehearsal.device.ledger import Ledger

_LAST_STEPS = 3  # that are left when the rows count as full


def generate_at_most(generator: NativeGenerator, call: Generate, gpu: SimulatedGpu) -> Ledger | None:
    """Gives the cost of one decoding step, with as many rows as the cache holds at their greatest length."""
    assert call.result is not None
    value, scheduler, vocab = call.result, generator.scheduler, generator.model.model.shape.vocab
    rows = ceil((value.rows or ASSUMED_ROWS * value.group) * (call.ahead + 1) / generator.model.role.parallel.dp)
    assert generator.model.role.generation is not None
    top_p, top_k = generator.model.role.generation.cuts_of(call.top_p, call.top_k)
    if "top_p" in call.schedules:  # which may start at 1
        top_p = min(top_p, 0.99)
    for first in range(0, rows, call.n):
        prompt = [first % vocab] * max(1, value.prompt_tokens)
        seeds = range(min(call.n, rows - first))
        settings = {"max_new_tokens": value.new_tokens, "temperature": call.temperature, "top_p": top_p, "top_k": top_k}
        generator.submit(Request(id=first, prompt=prompt, seeds=seeds, **settings))  # type: ignore[arg-type]
    step, runner = None, generator.runner()
    with generator.model.active(), torch.no_grad():
        _prefill(generator)
        if scheduler.running:
            runner.decode(scheduler.running, *scheduler.next_decode(1))  # the most rows
            while (left := scheduler.running[0].remaining - _LAST_STEPS) > 0:
                steps, _ = scheduler.next_decode(min(left, 64))
                scheduler.extend(scheduler.running, _drawn(scheduler.running, steps, vocab), 0)
            steps, copies = scheduler.next_decode(2)
            runner.decode(scheduler.running, 1, copies)  # which may capture a graph
            # The host reads the device once for a burst of steps, which is no part of any one of them.
            one = gpu.new_ledger()
            runner.decode(scheduler.running, 1, Copies([], []))
            two = gpu.new_ledger()
            runner.decode(scheduler.running, steps, Copies([], []))
            step = two.less(one) if steps == 2 else one
            gpu.new_ledger()
            scheduler.drop_cache()  # as a preemption would, so that whole rows are computed again
            _prefill(generator)
    for first in range(0, rows, call.n):
        generator.abort(first)
    return step


def _prefill(generator: NativeGenerator) -> None:
    scheduler, most = generator.scheduler, [0, 0, 0]
    while chunks := scheduler.next_prefill():
        ready = [chunk.sequence for chunk in chunks if chunk.is_last]
        new, old = sum(chunk.stop - chunk.start for chunk in chunks), sum(chunk.start for chunk in chunks)
        sizes = [new, new + old, sum(len(sequence.samples) for sequence in ready)]
        if any(size > largest for size, largest in zip(sizes, most, strict=True)):
            generator.runner().prefill(chunks)
            most = list(map(max, sizes, most))
        scheduler.extend(ready, _drawn(ready, 1, generator.model.model.shape.vocab), 0)


def _drawn(sequences: list[Sequence], steps: int, vocab: int) -> list[Drawn]:
    return [Drawn([sample.index % vocab] * steps, [0.0] * steps) for it in sequences for sample in it.samples]
