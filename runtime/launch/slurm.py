"""The batch step of a Slurm job: starts Ray on every node, runs `distrl run`, and requeues an unfinished run."""

import argparse
import json
import os
import queue
import secrets
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from distrl.compiler.plan.file import PlanFileError, read_plan
from distrl.compiler.plan.runs import checkpoints_of, is_remote
from distrl.runtime.errors import RunError
from distrl.runtime.launch.allocation import AllocatedNode, allocated_nodes, job_timing, node_address, requeue
from distrl.runtime.launch.network import route_to
from distrl.runtime.launch.slurm_node import JOINED, SIGNALLED
from distrl.runtime.remote_runs import RemoteRun, whole_checkpoints
from distrl.runtime.workers.embedded import RAY_ENVIRONMENT

_POLL_SECONDS = 0.2
_ASK_SECONDS = 30
_LAST_SECONDS = 5
_END_SECONDS = 20
_VERDICT_SECONDS = 900  # three times Slurm's default `SlurmdTimeout`
# Slurm refuses a step whose `--cpus-per-task` contradicts these.
_INHERITED_CPUS = ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK")
_ENDED = "ended"


class Steps:
    """One job step for each node. Each runs a Ray node until its standard input closes, as it does when we end."""

    def __init__(self, logs: Path) -> None:
        self.events: queue.SimpleQueue[tuple[AllocatedNode, str, str]] = queue.SimpleQueue()
        self._logs = logs
        self._started: list[tuple[AllocatedNode, subprocess.Popen[str], threading.Thread]] = []

    def start(self, node: AllocatedNode, *where: str) -> None:
        options = ["--nodes=1", "--ntasks=1", f"--nodelist={node.name}", f"--cpus-per-task={node.cpus}"]
        options += ["--cpu-bind=none", "--export=ALL"]
        options += [f"--gpus-per-node={node.gpus}"] if node.gpus else []
        options += [] if node.component is None else [f"--het-group={node.component}"]
        program = [sys.executable, "-P", "-m", "distrl.runtime.launch.slurm_node", json.dumps(asdict(node)), *where]
        # Errors that could quote a node's own data must not reach the shared disk.
        program += [] if node.holds_data else [f"--logs={self._logs / node.name}"]
        environment = {name: value for name, value in os.environ.items() if name not in _INHERITED_CPUS}
        # Slurm may send SIGTERM to all our descendants, and srun would then kill its step.
        step = subprocess.Popen(
            ["setsid", "--fork", "srun", *options, *program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment | RAY_ENVIRONMENT,
        )
        reader = threading.Thread(target=self._read, args=(node, step), daemon=True)
        reader.start()
        self._started.append((node, step, reader))

    def close(self) -> None:
        for _, step, _ in self._started:
            assert step.stdin
            step.stdin.close()
        deadline = time.monotonic() + _END_SECONDS
        for _, _, reader in self._started:
            reader.join(max(deadline - time.monotonic(), 0))

    def running(self) -> list[str]:
        """The nodes whose steps have not ended."""
        return [node.name for node, _, reader in self._started if reader.is_alive()]

    def _read(self, node: AllocatedNode, step: subprocess.Popen[str]) -> None:
        assert step.stdout
        step.wait()
        for line in step.stdout:
            event, _, detail = line.strip().partition(" ")
            self.events.put((node, event, detail))
        self.events.put((node, _ENDED, ""))


class Job:
    def __init__(self, nodes: list[AllocatedNode], steps: Steps, command: list[str], out: str, grace: float) -> None:
        self.nodes, self.steps, self.command, self.out, self.grace = nodes, steps, command, out, grace
        self.head = next(node for node in nodes if node.name == os.environ["SLURMD_NODENAME"])
        self.address = ""
        self.joined: set[str] = set()
        self.signalled = self.out_of_time = self._tried_requeue = False
        self._timing, self._asked = job_timing(), time.monotonic()
        self._checkpoints = self._saved()

    def run(self) -> int:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))
        try:
            self._start_ray()
            status = 128 + signal.SIGTERM if self._must_stop() else self._run_driver()
            if status and self._must_stop() and not self._tried_requeue:
                self._requeue()
        finally:
            self.steps.close()
        if status:
            self._await_verdict()
        return status

    def _start_ray(self) -> None:
        """The driver checks the cluster as soon as it connects, so every node must have joined by then."""
        patience = float(os.environ.get("RAY_START_SECONDS", 600))
        deadline = time.monotonic() + patience
        others = [node for node in self.nodes if node != self.head]
        # The address that leads to another node. A host's own name often stands for a loopback address.
        host = route_to(node_address(others[0].name)) if others else "127.0.0.1"
        print(f"Starting Ray on {len(self.nodes)} node(s)", flush=True)
        self.steps.start(self.head, f"--listen={host}")
        while len(self.joined) < len(self.nodes) and not self._must_stop():
            had_head = bool(self.address)
            if lost := self._take_event():
                raise RunError(f"Ray ended on {lost.name} as it started; its error is above")
            if self.address and not had_head:
                for node in others:
                    self.steps.start(node, f"--join={self.address}")
            if time.monotonic() > deadline:
                late = ", ".join(node.name for node in self.nodes if node.name not in self.joined)
                raise RunError(f"Ray did not start on {late} within {patience:g} s (RAY_START_SECONDS)")

    def _run_driver(self) -> int:
        driver = subprocess.Popen([*self.command, "--address", self.address])
        told = False
        while driver.poll() is None:
            lost = self._take_event()
            if self._must_stop():
                if not told:
                    driver.terminate()
                    told = True
                if not self._tried_requeue and time.time() > self._timing.end - _LAST_SECONDS:
                    self._requeue()  # the step has outlasted the grace, and a job that times out is not requeued
            elif lost and lost != self.head and lost.name in self.joined:
                self.joined.remove(lost.name)
                self.steps.start(lost, f"--join={self.address}")  # for a run that has `restarts`
        return driver.returncode if driver.returncode >= 0 else 128 - driver.returncode

    def _await_verdict(self) -> None:
        """Ray misses a failed node minutes before Slurm does, and Slurm requeues only a job that is still running."""
        if self._must_stop() or not (silent := self.steps.running()):
            return
        print(f"No answer from {', '.join(silent)}. Waiting for Slurm to notice and requeue the job", flush=True)
        deadline = time.monotonic() + _VERDICT_SECONDS
        while self.steps.running() and time.monotonic() < deadline and not self._must_stop():
            self._take_event()
        if self.out_of_time:
            self._requeue()

    def _take_event(self) -> AllocatedNode | None:
        """The node whose step has ended, if that is the event."""
        with suppress(queue.Empty):
            node, event, detail = self.steps.events.get(timeout=_POLL_SECONDS)
            if event == _ENDED:
                return node
            if event == JOINED:
                self.joined.add(node.name)
                self.address = self.address or detail
            # A preemption's notice reaches the steps alone.
            self.signalled |= event == SIGNALLED
        return None

    def _must_stop(self) -> bool:
        if not self.signalled and not self.out_of_time:
            if time.monotonic() - self._asked > _ASK_SECONDS:  # the limit can be changed
                self._asked = time.monotonic()
                with suppress(RunError):  # a job outlives its controller's restart
                    self._timing = job_timing()
            self.out_of_time = time.time() >= self._timing.stop_at(self.grace)
        return self.signalled or self.out_of_time

    def _requeue(self) -> None:
        self._tried_requeue = True
        try:
            timing = job_timing()
            # A job that was cancelled, or that Slurm has requeued, no longer counts as running.
            if not timing.running or not (timing.preempted or self.out_of_time):
                return
            if not timing.preempted and self._saved() <= self._checkpoints:
                raise RunError("it saved no checkpoint, so it would get no further. Give it a longer time limit")
            requeue()
            print("The job is requeued, and will resume from its last checkpoint", flush=True)
        except RunError as error:
            print(f"The job is not requeued: {error}", flush=True)

    def _saved(self) -> set[object]:
        if is_remote(self.out):
            return set(whole_checkpoints(RemoteRun(self.out, Path()).sizes()))
        return set(checkpoints_of(Path(self.out)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--group", type=json.loads, action="append", required=True, help="one for each component")
    parser.add_argument("--grace", type=float, required=True, help="seconds before the time limit at which to stop")
    parser.add_argument("--out")
    arguments, options = parser.parse_known_args()
    # In the environment alone, which srun hands to each node.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    try:
        name = read_plan(arguments.plan).experiment.name
        place = arguments.out or f"runs/{name}"
        command = ["distrl", "run", str(arguments.plan), f"--out={place}", *options]
        out = Path("runs", name) if is_remote(place) else Path(place)
        attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
        logs = out.absolute() / "logs" / f"slurm-{os.environ['SLURM_JOB_ID']}.{attempt}"
        sys.exit(Job(allocated_nodes(arguments.group), Steps(logs), command, place, arguments.grace).run())
    except (RunError, PlanFileError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
