"""Randomness by key, and never by rank or by the order of calls. Stored runs depend on both formulas."""

import hashlib

import numpy as np


def random_for(*key: object) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(hashlib.sha256(repr(key).encode()).digest()))


def seed_of(*key: object) -> int:
    """Below 2**63."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1
