"""What signals do to a run."""

import signal

import pytest

from distrl.runtime.executor import stopping
from distrl.runtime.executor.observer import Observer


def test_only_ctrl_c_cuts_a_stop_short(monkeypatch):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", 0)
    with stopping.StopRequest(Observer()) as stop:
        stop.patient = True
        for _ in range(3):
            signal.raise_signal(signal.SIGTERM)
        assert stop.signal == signal.SIGTERM
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
