"""Tunes the host's allocator for a process that computes on its CPU."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """glibc would hand each pass's activations back to the kernel, and the next pass would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(most_mappings, 0)
