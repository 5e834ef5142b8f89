"""Runs plans on one Ray cluster, and restarts them after faults."""

import math
import time
from pathlib import Path
from typing import Self

from distrl.compiler.plan.plan import Plan
from distrl.runtime.checkpoint.fingerprints import python_files
from distrl.runtime.checkpoint.manifest import Checkpoint
from distrl.runtime.errors import RunError
from distrl.runtime.executor.attempt import Attempt
from distrl.runtime.executor.device_check import examine
from distrl.runtime.executor.faults import Restarts, kind_of
from distrl.runtime.executor.folder import RunFolder
from distrl.runtime.executor.history import History, SpecFiles
from distrl.runtime.executor.monitor import SlowError
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.print_log import logging_prints
from distrl.runtime.executor.ray_backend import RayBackend
from distrl.runtime.executor.recorder import RunResult
from distrl.runtime.executor.stopping import StopRequest
from distrl.runtime.executor.tracing import tracing
from distrl.runtime.health.report import Report
from distrl.runtime.workers.cluster import connect


class Session:
    def __init__(self, log_folder: Path, address: str | None = None) -> None:
        self.log_folder, self.address = log_folder, address
        self._backend = RayBackend()

    def __enter__(self) -> Self:
        self.cluster = connect(self.address, logs=self.log_folder)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._backend.close()
        finally:
            self.cluster.close()

    def examine(self, plan: Plan) -> Report:
        """Measures the devices of the plan's processes."""
        try:
            self._backend.prepare(plan, math.inf)
            return examine(plan, self._backend)
        except BaseException:
            self._backend.close()
            raise

    def run(
        self, plan: Plan, folder: Path, observer: Observer | None = None, time_limit: float | None = None
    ) -> RunResult:
        with RunFolder(folder) as held:
            observer = observer or Observer()
            return self.run_in(plan, held, observer, StopRequest(observer), time_limit)

    def run_in(
        self,
        plan: Plan,
        folder: RunFolder,
        observer: Observer,
        stop: StopRequest,
        time_limit: float | None = None,
        trace: bool = False,
        profiled_step: int | None = None,
        spec: SpecFiles | None = None,
        origin: Checkpoint | None = None,
    ) -> RunResult:
        """`origin` is what `Branch.start` gave."""
        deadline = time.monotonic() + (time_limit or math.inf)
        self.cluster.ship(python_files(plan))
        history = History(folder, plan, spec)
        with (
            tracing(folder, observer, trace, profiled_step) as tracer,
            logging_prints(folder.logs, self.cluster.collect_prints, observer),
        ):
            restarts = Restarts(plan.experiment.restarts)
            while True:
                # Before any process starts, since it refuses a checkpoint that is damaged or does not fit.
                attempt = Attempt(plan, self._backend, folder, observer, stop, history, tracer, origin)
                try:
                    observer.status("placing the pools")
                    if restarts.used:
                        self._backend.prepare_again(observer.warn)
                    else:
                        self._backend.prepare(plan, deadline)
                    return attempt.run()
                except SlowError:
                    raise  # the attempt ended in good order, so its processes can stay
                except Exception as error:
                    cause = self._backend.first_cause(error)
                    self._abandon(folder, stop)
                    if stop.signal:
                        # A scheduler signals Ray's processes too, so this is how the stop looks from here.
                        observer.warn(str(cause))
                        raise KeyboardInterrupt from None
                    if not isinstance(cause, RunError):
                        raise
                    if kind_of(cause) != "input":
                        folder.require_room()
                    if not restarts.most:
                        raise cause from None
                    if refusal := restarts.refusal(cause, attempt.result.step):
                        observer.note(f"the run does not restart: {refusal}")
                        raise cause from None
                    observer.warn(f"{cause}\nrestart {restarts.used} of {restarts.most}")
                except BaseException:
                    self._abandon(folder, stop)
                    raise

    def _abandon(self, folder: RunFolder, stop: StopRequest) -> None:
        stop.patient = False
        self._backend.close()
        folder.checkpoints.clear_partial()
