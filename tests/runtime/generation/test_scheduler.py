"""The scheduler alone, with a model whose cache holds tokens in place of keys."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.compiler.plan.paging import PAGE_TOKENS, paged_tokens, pages_for
from distrl.runtime.generation.native.scheduler import Drawn, Scheduler
from distrl.runtime.generation.protocol import Endings, Request, Sampling

END = 0


def next_token(seed, tokens):
    """Few tokens, so that samples often agree."""
    return random.Random(f"{seed}{tokens}").choices([END, 1, 2], [1, 25, 4])[0]


def alone(request, seed):
    tokens = []
    while len(tokens) < request.max_new_tokens and END not in tokens:
        tokens.append(next_token(seed, request.prompt + tokens))
    return tokens


def serve(requests, pages, burst=1, prefill_tokens=40):
    """Every draw reads its context back from the pages, so a wrong or overwritten page changes its token."""
    scheduler = Scheduler(pages, Endings(Sampling(end_tokens=frozenset({END})), str), burst == 1, prefill_tokens)
    memory, done = [[None] * PAGE_TOKENS for _ in range(pages)], []

    def write(sequence, place, token):
        memory[sequence.pages[place // PAGE_TOKENS]][place % PAGE_TOKENS] = token

    def draw(sequence, sample, length):
        context = [token for page in sequence.pages for token in memory[page]][:length]
        return next_token(sequence.request.seeds[sample.index], context)

    for request in requests:
        scheduler.add(request)
    while scheduler.waiting or scheduler.running:
        if chunks := scheduler.next_prefill():
            assert sum(chunk.stop - chunk.start for chunk in chunks) <= prefill_tokens
            for sequence, start, stop in chunks:
                for place in range(start, stop):
                    write(sequence, place, sequence.tokens[place])
            ready = [chunk.sequence for chunk in chunks if chunk.is_last]
            tokens = [[draw(it, sample, len(it.tokens))] for it in ready for sample in it.samples]
        else:
            steps, copies = scheduler.next_decode(burst)
            for target, page in [(target, list(memory[source])) for source, target in copies.pages]:
                memory[target] = page
            ready = scheduler.running
            samples = [(it, sample, it.tokens[-1:]) for it in ready for sample in it.samples]
            for step in range(steps):
                for sequence, _, own in samples:
                    write(sequence, sequence.computed + step, own[-1])
                for sequence, sample, own in samples:
                    own.append(draw(sequence, sample, sequence.computed + step + 1))
            tokens = [own[1:] for _, _, own in samples]
        done += scheduler.extend(ready, [Drawn(own, [0.0] * len(own)) for own in tokens], 0)
    assert scheduler.pages.available == pages
    return scheduler, [it.tokens for it in sorted(done, key=lambda it: (it.request, it.index))]


def request(id, length, count, new, first=1):
    prompt = [first] + [1 + place % 2 for place in range(length - 1)]
    return Request(id=id, prompt=prompt, seeds=range(10 * id, 10 * id + count), max_new_tokens=new)


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 90), st.integers(1, 5), st.integers(1, 50), st.integers(1, 2)), max_size=6),
    st.integers(0, 12),
    st.sampled_from([1, 5, 16]),
)
def test_any_cache_that_holds_one_row_gives_the_same_tokens(sizes, spare_pages, burst):
    requests = [request(id, *each) for id, each in enumerate(sizes)]
    least = max((pages_for(len(it.prompt) + it.max_new_tokens) for it in requests), default=1)
    _, tokens = serve(requests, least + spare_pages, burst)
    assert tokens == [alone(it, seed) for it in requests for seed in it.seeds]


def test_the_compilers_count_of_pages_needs_no_preemption():
    requests = [request(id, 47, 4, 40, first=3 + id) for id in range(3)]
    scheduler, _ = serve(requests, paged_tokens(12, 4, 47, 40) // PAGE_TOKENS)
    assert scheduler.preemptions == 0


def test_a_group_holds_its_prompt_once_and_rows_grow_as_they_go():
    scheduler, tokens = serve([request(0, 160, 8, 1000)], 2000)
    assert scheduler.pages.peak <= 10 + sum(pages_for(len(each)) for each in tokens)
