"""Counts the work that this process has done, by which the driver tells a long call from one that hangs."""

_done = 0


def advance() -> None:
    """Called after each small piece of a call, such as a micro-batch or a decoding step."""
    global _done
    _done += 1


def done() -> int:
    return _done
