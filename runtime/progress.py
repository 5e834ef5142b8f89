"""Counts the work that this process has done, by which the driver tells a long call from one that hangs."""

from datetime import timedelta

# How long torch, Megatron and links wait for a peer. The peer may be in a healthy call of any length, and only the
# watch on progress can tell. It stays below 2**31 ms, which is the most that `poll` takes.
PEER_TIMEOUT = timedelta(days=24)

_done = 0


def advance() -> None:
    """Called after each small piece of a call, such as a micro-batch or a decoding step."""
    global _done
    _done += 1


def done() -> int:
    return _done
