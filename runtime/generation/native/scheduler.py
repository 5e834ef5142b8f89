"""Continuous batching: which sequences the next pass computes, and which pages they hold. It touches no tensor."""

from bisect import insort, insort_left
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from distrl.compiler.plan.paging import DECODE_ROWS, PAGE_TOKENS, PREFILL_TOKENS, PREFIX_TOKENS, pages_for
from distrl.runtime.generation.native.pages import Pages
from distrl.runtime.generation.native.sequence import Sample, Sequence
from distrl.runtime.generation.protocol import Completion, Endings, FinishReason, Request

# A sequence is admitted only if every sample could then grow by this much, so that it is not preempted at once.
_HEADROOM_TOKENS = 64


class Chunk(NamedTuple):
    """The tokens of a sequence that one prefill pass computes."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.sequence.tokens)


class Drawn(NamedTuple):
    """One sample's new tokens. Any that follow its end are dropped."""

    tokens: list[int]
    log_probs: list[float]


class Copies(NamedTuple):
    """What sequences that have parted must copy before they write: each a source and a target."""

    pages: list[tuple[int, int]]
    slots: list[tuple[int, int]]


class Scheduler:
    def __init__(
        self, pages: int, endings: Endings, merge: bool, prefill_tokens: int = PREFILL_TOKENS, slots: int = 0
    ) -> None:
        """With `merge`, samples stay in one sequence until they draw different tokens.

        A recurrent model has `slots`, which bound the samples. Its prefixes are not reused: their states are gone.
        """
        self.pages, self.slots, self._is_recurrent = Pages(pages), Pages(slots), slots > 0
        self._most_rows = min(slots or DECODE_ROWS, DECODE_ROWS)
        self.experts_of: Callable[[list[int], int], Tensor] | None = None  # the first tokens on some pages
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # by priority, then oldest first; all but the last token of each are computed
        self.preemptions = 0
        self._endings, self._merge, self._prefill_tokens = endings, merge, prefill_tokens

    def add(self, request: Request) -> None:
        samples = [Sample(index) for index in range(len(request.seeds))]
        for first in range(0, len(samples), self._most_rows):
            sequence = Sequence(request, samples[first : first + self._most_rows], list(request.prompt))
            is_begun = bool(self.waiting and self.waiting[0].pages)
            insort(self.waiting, sequence, lo=int(is_begun), key=_priority)

    def next_prefill(self) -> list[Chunk]:
        """Empty when nothing waits, or nothing more fits. A sequence runs once its last chunk is given."""
        chunks: list[Chunk] = []
        budget, prefixes = self._prefill_tokens, 0
        while self.waiting and budget and (self.waiting[0].pages or self._admit(self.waiting[0])):
            sequence = self.waiting[0]
            prefixes += sequence.computed
            if chunks and prefixes > PREFIX_TOKENS:
                break
            chunk = Chunk(sequence, sequence.computed, min(len(sequence.tokens), sequence.computed + budget))
            chunks.append(chunk)
            budget -= chunk.stop - chunk.start
            # Each layer writes all new keys before it reads any, so later chunks of this very pass can use these.
            self._mark_computed(sequence, chunk.stop)
            if chunk.is_last:
                insort(self.running, self.waiting.popleft(), key=_priority)
        return chunks

    def next_decode(self, most_steps: int) -> tuple[int, Copies]:
        """Gives every running sequence room to grow, preempting the newest where need be.

        It returns the steps to take, and what to copy first.
        """
        steps = min(most_steps, *(sequence.remaining for sequence in self.running))
        copies = Copies([], [])
        served = 0
        while served < len(self.running):
            if self._grow(self.running[served], steps, copies):
                served += 1
            else:
                self.preemptions += 1
                self._preempt_newest()
        return steps, copies

    def extend(self, sequences: list[Sequence], drawn: list[Drawn], version: int) -> list[Completion]:
        """Takes the new tokens of each of these sequences' samples, and gives the completions that have ended."""
        ended: list[Completion] = []
        going_on: dict[Sequence, list[Sequence]] = {}
        draws = iter(drawn)
        for sequence in sequences:
            going_on[sequence] = []
            for branch, own in self._branches(sequence, draws):
                if reason := self._append(branch, own, version):
                    experts = self.experts_of(branch.pages, branch.computed) if self.experts_of else None
                    ended += branch.completions(reason, experts)
                    self._drop_pages(branch)
                else:
                    going_on[sequence].append(branch)
        # Branches stay neighbours, so that a CPU finds their common pages in its caches.
        self.running = [branch for sequence in self.running for branch in going_on.get(sequence, (sequence,))]
        return ended

    def abort(self, request: int) -> list[Completion]:
        aborted = [sequence for sequence in (*self.running, *self.waiting) if sequence.request.id == request]
        self.running = [sequence for sequence in self.running if sequence.request.id != request]
        self.waiting = deque(sequence for sequence in self.waiting if sequence.request.id != request)
        for sequence in aborted:
            self._drop_pages(sequence)
        return [completion for sequence in aborted for completion in sequence.completions("abort")]

    def drop_cache(self) -> None:
        """Open sequences keep their tokens, and compute them again."""
        for sequence in self.waiting:
            self._drop_pages(sequence)
        while self.running:
            self._preempt_newest()
        self.pages.forget_prefixes()

    def _admit(self, sequence: Sequence) -> bool:
        # Its last token is always computed, since that gives the next one's logits.
        cached = self.pages.lookup(sequence.digests((len(sequence.tokens) - 1) // PAGE_TOKENS))
        missing = pages_for(len(sequence.tokens)) - len(cached)
        if self.running:
            together = [*self.running, sequence]
            needed = missing + self.pages.count_idle(cached) + sum(map(self._headroom, together))
            if needed > self.pages.available or sum(len(each.samples) for each in together) > self._most_rows:
                return False
        self.pages.hold(cached)
        sequence.pages = cached + [self.pages.take() for _ in range(missing)]
        sequence.slots = [self.slots.take()] if self._is_recurrent else []
        sequence.computed, sequence.published = len(cached) * PAGE_TOKENS, len(cached)
        return True

    @staticmethod
    def _headroom(sequence: Sequence) -> int:
        return len(sequence.samples) * pages_for(min(sequence.remaining, _HEADROOM_TOKENS))

    def _grow(self, sequence: Sequence, steps: int, copies: Copies) -> bool:
        pages, place = sequence.pages, sequence.computed // PAGE_TOKENS
        shared = place < len(pages) and self.pages.is_shared(pages[place])
        missing = max(pages_for(sequence.computed + steps) - len(pages), 0)
        if missing + shared > self.pages.available:
            return False
        if shared:
            copies.pages.append(_unshared(self.pages, pages, place))
        if sequence.slots and self.slots.is_shared(sequence.slots[0]):
            copies.slots.append(_unshared(self.slots, sequence.slots, 0))
        pages += [self.pages.take() for _ in range(missing)]
        return True

    def _branches(self, sequence: Sequence, draws: Iterator[Drawn]) -> list[tuple[Sequence, list[Drawn]]]:
        """Splits the sequence by what its samples drew."""
        alike: dict[object, tuple[list[Sample], list[Drawn]]] = {}
        for sample, own in zip(sequence.samples, draws, strict=False):
            samples, drawn = alike.setdefault(tuple(own.tokens) if self._merge else sample, ([], []))
            samples.append(sample)
            drawn.append(own)
        (sequence.samples, first), *others = alike.values()
        for _ in others:
            self.pages.hold(sequence.pages)
            self.slots.hold(sequence.slots)
        return [(sequence, first), *((sequence.fork(samples), drawn) for samples, drawn in others)]

    def _append(self, sequence: Sequence, drawn: list[Drawn], version: int) -> FinishReason | None:
        before, reason = sequence.drawn, None
        for token in drawn[0].tokens:
            sequence.tokens.append(token)
            if reason := self._endings.reason(sequence.request, sequence.tokens, sequence.drawn):
                break
        kept = sequence.drawn - before
        for sample, own in zip(sequence.samples, drawn, strict=True):
            sample.log_probs += own.log_probs[:kept]
            sample.versions += [version] * kept
        self._mark_computed(sequence, len(sequence.tokens) - 1)
        return reason

    def _mark_computed(self, sequence: Sequence, tokens: int) -> None:
        sequence.computed, full = tokens, tokens // PAGE_TOKENS
        if full > sequence.published and not self._is_recurrent:
            digests = sequence.digests(full)
            for place in range(sequence.published, full):
                self.pages.publish(sequence.pages[place], digests[place])
            sequence.published = full

    def _preempt_newest(self) -> None:
        self._drop_pages(self.running[-1])
        insort_left(self.waiting, self.running.pop(), key=_priority)

    def _drop_pages(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        self.slots.release(sequence.slots)
        sequence.pages, sequence.slots, sequence.computed, sequence.published = [], [], 0, 0


def _priority(sequence: Sequence) -> int:
    return sequence.request.priority


def _unshared(pool: Pages, held: list[int], place: int) -> tuple[int, int]:
    source, held[place] = held[place], pool.take()
    pool.release([source])
    return source, held[place]
