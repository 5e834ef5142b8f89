"""Spans are timed by the device, and never make the host wait within a call."""

from unittest.mock import patch

import pytest
import torch

from distrl.runtime.workers.spans import recording, span
from tests.gpu.device import on_gpu

pytestmark = pytest.mark.slow


def products(device, count):
    matrix = torch.ones(512, 512, device=device)
    for _ in range(count):
        matrix @ matrix


def record(*_):
    device = torch.device("cuda", 0)
    products(device, 1)  # the first one loads libraries
    with patch.multiple(torch.cuda, Event=None, synchronize=None), recording(None, device) as plain, span("untraced"):
        products(device, 1)
    with recording("spans", device) as traced, patch.object(torch.cuda, "synchronize", None):
        for name, count in (("short", 1), ("long", 200)):
            with span(name):
                products(device, count)
    return plain.spans, traced.spans


def test_spans_follow_the_devices_work():
    plain, (short, long) = on_gpu(record)
    assert plain == []
    assert short.start <= short.end <= long.start
    assert long.end - long.start > 5 * (short.end - short.start) > 0
