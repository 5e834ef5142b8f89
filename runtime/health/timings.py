"""What a rank has computed, and in how long."""

from collections.abc import Sequence
from typing import NamedTuple


class ComputeTiming(NamedTuple):
    """Some consecutive passes. The three counts are summed over the layers that were timed."""

    seconds: float
    passes: float
    tokens: float
    pairs: float  # of a query and a key

    @property
    def per_token(self) -> float:
        return self.seconds / self.tokens

    def slowdown(self, other: "ComputeTiming") -> float:
        """A lower bound, whatever a pass, a token and a pair each cost, so longer or fewer rows never look slow."""
        return self.seconds / other.seconds / max(own / theirs for own, theirs in zip(self[1:], other[1:], strict=True))


def total(timings: Sequence[ComputeTiming]) -> ComputeTiming:
    return ComputeTiming(*map(sum, zip(*timings, strict=True)))
