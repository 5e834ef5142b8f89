"""What counts as progress in code that reports none."""

import threading
import time

import pytest

from distrl.runtime import heartbeat


def computing(wait):
    for _ in range(8):
        wait()
        wait()
        wait()


def spinning(wait):
    for _ in range(12):
        wait()
        wait()


def progress_of(code, cpu_seconds):
    """Over the later beats. One is taken at each `wait`, after this much work."""
    beats, seen = heartbeat.beats(), []

    def beat():
        until = time.process_time() + cpu_seconds
        while time.process_time() < until:
            pass
        seen.append(next(beats).progress)

    def wait():
        turn.release()
        done.acquire()

    def listen():
        for _ in range(24):
            turn.acquire()
            while heartbeat._main_stack()[0][1] != wait.__code__.co_firstlineno + 2:
                time.sleep(0.001)
            beat()
            done.release()

    turn, done = threading.Lock(), threading.Lock()
    turn.acquire()
    done.acquire()
    threading.Thread(target=listen, daemon=True).start()
    code(wait)
    return seen[-1] - seen[3]


@pytest.mark.parametrize(
    ("code", "busy", "expected"), [(computing, True, 20), (spinning, True, 0), (computing, False, 0)]
)
def test_code_works_when_it_uses_the_cpu_and_moves_on(monkeypatch, code, busy, expected):
    monkeypatch.setattr(heartbeat, "_WORKING_CPU_SECONDS", 0.02)
    assert progress_of(code, 0.02 * busy) == expected
