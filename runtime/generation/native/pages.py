"""Who holds each page of the KV cache, and which pages hold a prefix that a later request could use."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


class Pages:
    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self._holders = [0] * count
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and held by none, least recently used first
        self.peak = 0  # the most that were held at a time

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_digest[self._digests.pop(page)]
        self.hold([page])
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)
        self.peak = max(self.peak, len(self._holders) - self.available)

    def release(self, pages: Sequence[int]) -> None:
        # A prefix's last pages are evicted first, since they are of no use without those before them.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digests:
                self._idle[page] = None
            else:
                self._free.append(page)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def publish(self, page: int, digest: bytes) -> None:
        """The page is full, and `digest` is of all the tokens up to its end."""
        if digest not in self._by_digest and page not in self._digests:
            self._by_digest[digest], self._digests[page] = page, digest

    def lookup(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is still there."""
        return [self._by_digest[digest] for digest in takewhile(self._by_digest.__contains__, digests)]

    def forget_prefixes(self) -> None:
        self._free = sorted([*self._free, *self._idle], reverse=True)
        self._idle.clear()
        self._by_digest.clear()
        self._digests.clear()
