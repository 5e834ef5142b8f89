"""Notes that all of a cluster's drivers and workers can read: heartbeats, prints, and what is detached."""

import pickle
import time
import uuid
from typing import Any

from ray.experimental import internal_kv

from distrl.runtime.errors import RunError

_NAMESPACE = b"distrl"
_FORMAT_VERSION = 2


def write(key: str, value: object) -> None:
    internal_kv._internal_kv_put(key, pickle.dumps((_FORMAT_VERSION, value)), namespace=_NAMESPACE)


def read(key: str) -> Any:
    stored = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
    if stored is None:
        return None
    version, value = pickle.loads(stored)
    if version != _FORMAT_VERSION:
        raise RunError(f"`{key}` on this cluster was made by another version of distrl")
    return value


def post(queue: str, value: object) -> None:
    write(f"{queue}/{time.time_ns()}-{uuid.uuid4().hex}", value)


def collect(queue: str) -> list[Any]:
    """Takes out what has been posted, oldest first. For one reader."""
    values = []
    for key in sorted(internal_kv._internal_kv_list(f"{queue}/", namespace=_NAMESPACE)):
        values.append(read(key.decode()))
        remove(key.decode())
    return values


def remove(key: str, *, prefix: bool = False) -> None:
    internal_kv._internal_kv_del(key, del_by_prefix=prefix, namespace=_NAMESPACE)
