"""Copies each step's metrics to the trackers that the spec's `log` block names."""

import json
import secrets
import time
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from distrl.compiler.plan.experiment import Log
from distrl.runtime.errors import InputError
from distrl.runtime.files import write_atomically


class Trackers:
    """`first_step` is the step that this process starts with: above 1 when it resumes."""

    def __init__(self, folder: Path, log: Log, name: str, first_step: int = 1) -> None:
        for package, wanted in (("tensorboard", log.tensorboard), ("wandb", log.wandb)):
            if wanted and find_spec(package) is None:
                raise InputError(f"`log.{package}` needs an extra: in a clone of distrl, pip install '.[{package}]'")
        self._trackers: list[_TensorBoard | _WeightsAndBiases] = []
        if log.wandb:
            self._trackers.append(_WeightsAndBiases(folder, log.wandb, log.wandb_name or name, first_step))
        if log.tensorboard:
            self._trackers.append(_TensorBoard(folder / "tensorboard", first_step))

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        numbers = {key: value for key, value in metrics.items() if key != "step" and isinstance(value, int | float)}
        for tracker in self._trackers:
            tracker.write(step, numbers)

    def close(self, failed: bool = False) -> None:
        while self._trackers:
            self._trackers.pop().close(failed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.close(failed=error is not None)


class _TensorBoard:
    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(folder))
        # This makes TensorBoard forget what an earlier process wrote from here on.
        self._add(first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        self._add(step, summary={"value": [{"tag": key, "simple_value": value} for key, value in numbers.items()]})

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class _WeightsAndBiases:
    def __init__(self, folder: Path, project: str, name: str, first_step: int) -> None:
        import wandb

        # A resumed run goes on under its id. W&B keeps the first value of a step that is done twice.
        note = folder / "wandb" / "run.json"
        run_id = json.loads(note.read_text())["id"] if first_step > 1 and note.exists() else secrets.token_hex(8)
        team, _, project = project.rpartition("/")
        try:
            self._run = wandb.init(
                entity=team or None,
                project=project,
                name=name,
                id=run_id,
                resume="allow",
                dir=folder,
                settings=wandb.Settings(silent=True, console="off"),
            )
        except wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start: {error}\nWith WANDB_MODE=offline it needs no login or server"
            ) from None
        note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(note, json.dumps({"format_version": 1, "id": run_id}))

    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log(dict(numbers), step=step, commit=True)

    def close(self, failed: bool) -> None:
        import wandb

        self._run.finish(exit_code=int(failed))
        wandb.teardown()  # its service process would otherwise outlive the run
